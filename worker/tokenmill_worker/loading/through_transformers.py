"""Loads a causal model of any family through transformers, and proves that it runs correctly."""

import logging
import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill_worker.loading import capacity
from tokenmill_worker.loading.gpu import Limits
from tokenmill_worker.loading.network import cause_of, load_network
from tokenmill_worker.loading.pass_memory import divide_memory
from tokenmill_worker.loading.refusals import check_runnable, refusal
from tokenmill_worker.model.delegated_limits import longest_padded, short_context
from tokenmill_worker.model.delegated_passes import Planner
from tokenmill_worker.model.delegated_runner import DelegatedModel, without_cudnn_attention
from tokenmill_worker.model.interface import Model
from tokenmill_worker.scheduling.blocks import BlockPool
from tokenmill_worker.scheduling.packing import pack
from tokenmill_worker.scheduling.sequence import Chunk, Group, Sequence

logger = logging.getLogger(__name__)

# Where two sequences are cut, step by step: unequal chunks, which pad first the shorter sequence
# and then the longer one if they share a pass, and then equal ones on unequal pasts.
_PROBE_CUTS = ((0, 0), (18, 2), (19, 5), (22, 8), (23, 9))
_PROBE_CACHE_TOKENS = 256
# The error allowed, as a share of the logits' spread. GPT-2's logits lie near -100, where
# rounding to bfloat16 alone costs about a tenth of the spread.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.3}
_PROBE_TEXT = "The old mill by the river ground wheat for seven villages, until the flood of 1908. "
# The tokens that a device computes in the time that one more pass would cost it: a GPU while
# Python launches the pass, and a CPU while it reads the weights.
_PADDING = {"cpu": 64, "cuda": 512}


def load_delegated(
    card: ModelCard,
    *,
    device: str,
    kv_cache_tokens: int | None,
    trust_remote_code: bool,
    reason: str,
    gpu_memory_utilization: float = 0.9,
    max_batch: int = 32,
    max_step_tokens: int = 256,
) -> Model:
    """`reason` says why the model is not native. Raises StartupError if it cannot run here."""
    check_runnable(card, trust_remote_code=trust_remote_code)
    try:
        network = load_network(card, device, trust_remote_code)
        planner = _choose_planner(network, card, _PADDING[device])
        trial = DelegatedModel(network, num_tokens=_PROBE_CACHE_TOKENS)
        _run_once(trial)
        if device == "cpu":
            kv_cache_tokens = kv_cache_tokens or capacity.cpu_cache_tokens(
                trial.bytes_per_token, card.context_length, max_batch
            )
        else:
            limits = Limits(
                max_batch,
                max_step_tokens,
                card.context_length,
                gpu_memory_utilization,
                kv_cache_tokens,
            )
            budget, kv_cache_tokens = divide_memory(trial, card.vocab_size, limits)
            planner = replace(planner, budget=budget)
            logger.info("keeping %d MiB of the GPU for a forward pass", budget.num_bytes >> 20)
    except Exception as error:  # another's code may raise anything
        raise refusal(card.name, cause_of(error)) from error
    logger.info("running %s through transformers: %s", card.name, reason)
    model = DelegatedModel(network, num_tokens=kv_cache_tokens, planner=planner)
    try:
        model.allocate_like(trial)
    except RuntimeError as error:
        raise StartupError(f"a KV cache of {kv_cache_tokens} tokens does not fit") from error
    return model


def _choose_planner(network: Any, card: ModelCard, padding: int) -> Planner:
    """The way of sharing passes that takes the fewest, among those that give the right logits."""
    config = network.config.get_text_config(decoder=True)
    longest = longest_padded(config)
    sharing = {
        "prompts of unequal length": Planner(padding, max_padded_length=longest),
        "sequences of unequal length": Planner(max_padded_length=longest),
    }
    failure = None
    for what, planner in sharing.items():
        try:
            _probe(planner, network, card)
        except Exception as error:
            if short_context(config):  # which cannot do without dummies
                raise
            failure = f"{what} will not share a pass: with padding, {cause_of(error)}"
        else:
            break
    else:
        planner = Planner(max_padded_length=0)
        _probe(planner, network, card)
    if failure:
        logger.warning("%s", failure)
    return planner


def _run_once(model: Model) -> None:
    """The shapes of a model's keys and values are known only once it has made some."""
    sequence = Sequence(Group(0, 0, b""), [0, 1])
    BlockPool(model.num_blocks, model.block_size).grow(sequence, 2)
    model.forward(pack([Chunk(sequence, 0, 2, 1)]))


def _probe(planner: Planner, network: Any, card: ModelCard) -> None:
    """Compares chunked, batched and paged logits with those of the model's own plain pass."""
    model = DelegatedModel(network, num_tokens=_PROBE_CACHE_TOKENS, planner=planner)
    text = card.tokenizer.encode(_PROBE_TEXT * 4, add_special_tokens=False)
    long, short = _PROBE_CUTS[-1]
    sequences = [Sequence(Group(0, 0, b""), ids) for ids in (text[:long], text[-short:])]
    pool = BlockPool(model.num_blocks, model.block_size)
    plain = []
    for sequence in sequences:
        sequence.is_short = len(sequence.token_ids) <= model.short_context
        pool.grow(sequence, len(sequence.token_ids))
        with torch.inference_mode(), without_cudnn_attention():
            token_ids = torch.tensor([sequence.token_ids], device=network.device)
            plain.append(network(input_ids=token_ids, use_cache=False).logits[0].float())
    expected, actual = [], []
    for starts, ends in pairwise(_PROBE_CUTS):
        spans = list(zip(sequences, plain, starts, ends, strict=True))
        chunks = [Chunk(sequence, start, end, end - start) for sequence, _, start, end in spans]
        actual.append(model.forward(pack(chunks)))
        expected += [logits[start:end] for _, logits, start, end in spans]
    if actual[0].shape[1] != card.vocab_size:
        raise StartupError(f"it gives {actual[0].shape[1]} logits for {card.vocab_size} tokens")
    wanted, got = torch.cat(expected).log_softmax(1), torch.cat(actual).log_softmax(1)
    error = float(((got - wanted).square().mean(1).sqrt() / wanted.std(1)).max())
    if math.isnan(error) or error > _TOLERANCES[network.dtype]:
        raise StartupError(
            "its logits change when a text is fed in pieces or in a batch, so it is not causal, "
            "or it keeps state other than keys and values"
        )
