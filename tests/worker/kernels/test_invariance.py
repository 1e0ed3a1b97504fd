"""On the CPU kernels a position's logits depend on its sequence's tokens and on nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import FAMILIES, make_checkpoint
from tests.worker.model.driver import load, logits_alone, make_batch, random_tokens

MOST_SEQUENCES, LONGEST = 6, 160


@pytest.fixture(scope="module", params=[(f, q) for f in FAMILIES for q in (None, "int8")], ids=str)
def models(request, tmp_path_factory):
    """One model on one, two and three threads."""
    family, quantize = request.param
    folder = make_checkpoint(tmp_path_factory.mktemp(family), family)
    return [load(folder, quantize=quantize, threads=n, max_step_tokens=16) for n in (1, 2, 3)]


def is_short(tokens):
    """Only LongRoPE heeds the mark. By parity, a batch often has both kinds."""
    return len(tokens) % 2 == 0


def run_interleaved(model, sequences, random):
    """Yields (sequence, position, logits) from random batches, chunks, blocks and logit rows."""
    free = random.sample(range(model.num_blocks), model.num_blocks)
    tables = [[free.pop() for _ in range(0, len(s), model.block_size)] for s in sequences]
    computed = [0] * len(sequences)
    while waiting := [s for s, tokens in enumerate(sequences) if computed[s] < len(tokens)]:
        runs, places, marks = [], [], []
        for s in random.sample(waiting, random.randint(1, len(waiting))):
            start = computed[s]
            new = sequences[s][start : start + random.choice([1, 1, 2, random.randint(1, LONGEST)])]
            runs.append((new, start, tables[s]))
            marks.append(is_short(sequences[s]))
            places += [(s, start + offset) for offset in range(len(new))]
            computed[s] += len(new)
        rows = sorted(random.sample(range(len(places)), random.randint(0, len(places))))
        for row, logits in zip(rows, model.forward(make_batch(runs, rows, marks)), strict=True):
            yield *places[row], logits


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, LONGEST), min_size=1, max_size=MOST_SEQUENCES),
    threads=st.integers(1, 3),
    random=st.randoms(use_true_random=True),
)
def test_logits_have_the_same_bits_however_they_are_computed(models, lengths, threads, random):
    sequences = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    alone = [logits_alone(models[0], tokens, is_short=is_short(tokens)) for tokens in sequences]
    for sequence, position, logits in run_interleaved(models[threads - 1], sequences, random):
        assert torch.equal(logits.view(torch.int32), alone[sequence][position].view(torch.int32))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_real_model_gives_the_same_bits_in_prefill_and_decode(card, quantize):
    model, tokens = load(card.folder, quantize=quantize), random_tokens(40)
    assert torch.equal(logits_alone(model, tokens), logits_alone(model, tokens, chunk=1))
