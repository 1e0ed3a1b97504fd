"""Models that run through transformers, loaded as for a GPU of 512 MiB."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.checkpoints import make_checkpoint
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill_worker.loading import through_transformers
from tokenmill_worker.model.synthetic import made_up_batch, wanting_last_logits

MEMORY, VOCABULARY = 2**29, 301
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
SIZES |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 256, "initializer_range": 0.1}
FAMILIES = {
    "bloom": {"num_attention_heads": 4, "seq_length": 4096},  # eager attention
    "granite": {  # sdpa, with grouped keys
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 4096,
        "attention_multiplier": 0.5,
        "max_position_embeddings": 4096,
    },
    "gpt2": {"num_attention_heads": 4, "n_positions": 40},  # a table of positions
}


class LiveBytes(TorchDispatchMode):
    """Stands in for the CUDA allocator's counters, on a CPU."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def reset(self):
        self.peak = self.now

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self._known.update(storages_in((args, kwargs)))
        for storage in storages_in(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, num_bytes):
        self.now += num_bytes
        self.peak = max(self.peak, self.now)


def storages_in(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Served:
    """A model, its network, and whether cuDNN's attention was on in each pass."""

    def __init__(self, card, network, **options):
        self.network, self.passes = network, []
        cudnn_is_on = torch.backends.cuda.cudnn_sdp_enabled
        network.register_forward_pre_hook(lambda *_: self.passes.append(cudnn_is_on()))
        options = {"kv_cache_tokens": None, "max_batch": 32, "max_step_tokens": 4096} | options
        self.model = through_transformers.load_delegated(
            card, device="cuda", trust_remote_code=False, reason="a test", **options
        )

    def run(self, batch):
        """The logits, the number of passes, and the peak of memory beside the logits."""
        torch.cuda.reset_peak_memory_stats()
        before, passes = torch.cuda.memory_allocated(), len(self.passes)
        logits = self.model.forward(batch)
        peak = torch.cuda.max_memory_allocated() - before - logits.nbytes
        return logits, len(self.passes) - passes, peak

    def check(self, logits, token_ids):
        """Compares `logits` with the last ones of a plain pass."""
        token_ids = torch.tensor(token_ids, dtype=torch.int64, device=logits.device)
        with torch.no_grad(), through_transformers.without_cudnn_attention():
            wanted = self.network(input_ids=token_ids[None]).logits[0, -len(logits) :].float()
        error = (logits - wanted).square().mean(1).sqrt() / wanted.std(1)
        assert error.max().item() < (1e-3 if self.network.dtype is torch.float32 else 0.15)


@pytest.fixture
def serve(device, tmp_path, monkeypatch):
    def load(family, change=lambda network: None, **options):
        make_checkpoint(tmp_path)  # for its tokenizer
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        card = open_model(str(tmp_path))
        network = load_network(card, device.type, False)
        change(network)
        monkeypatch.setattr(through_transformers, "load_network", lambda *_: network)
        return Served(card, network, **options)

    load_network = through_transformers.load_network
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (MEMORY, MEMORY))
    if device.type == "cuda":
        yield load
        return
    with LiveBytes() as live:
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", live.reset)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: live.now)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: live.peak)
        yield load


def own_tables(num_sequences, num_blocks):
    return np.arange(num_sequences * num_blocks, dtype=np.int32).reshape(num_sequences, -1)


@pytest.mark.parametrize(("family", "cache_tokens"), [("bloom", None), ("granite", 8192)])
def test_a_long_prompt_and_a_wide_batch_stay_within_the_budget(serve, family, cache_tokens):
    served = serve(family, kv_cache_tokens=cache_tokens)
    model, budget = served.model, served.model.planner.budget.num_bytes
    cache_bytes = model.num_blocks * model.block_size * model.bytes_per_token
    assert cache_bytes + budget + 2**28 < MEMORY
    assert model.num_blocks == 512 if cache_tokens else cache_bytes > 5 * budget

    prompt = made_up_batch([range(2000)], own_tables(1, 125), VOCABULARY)
    prompt = replace(prompt, logit_rows=prompt.logit_rows[-128:])
    # They share the prompt's blocks, as the prefix cache would have it, and then have one each.
    tables = np.hstack([prompt.block_tables.repeat(128, 0), 125 + own_tables(128, 1)])
    wide = made_up_batch([range(2000, 2001 + i % 2) for i in range(128)], tables, VOCABULARY)
    texts = [prompt.token_ids, np.append(prompt.token_ids, wide.token_ids[-2:])]
    for batch, text, num_checked in zip((prompt, wide), texts, (128, 2), strict=True):
        logits, num_passes, peak = served.run(batch)
        assert budget / 8 < peak <= budget < peak * num_passes
        served.check(logits[-num_checked:], text)


@pytest.mark.parametrize("family", ["bloom", "granite"])
def test_unequal_prompts_share_few_passes_without_cudnn(serve, family):
    served = serve(family, kv_cache_tokens=2048)
    batch = made_up_batch([range(n) for n in range(1, 33)], own_tables(32, 2), VOCABULARY)
    logits, num_passes, _ = served.run(batch)
    assert num_passes <= 4
    assert not any(served.passes)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    for start, end in zip(batch.query_starts[:-1:5], batch.query_starts[1::5], strict=True):
        served.check(logits[start:end], batch.token_ids[start:end])


def test_nans_in_dummies_stale_blocks_and_another_sequence_reach_no_real_row(serve):
    def spoil(_, inputs, embeddings):
        """The second sequence has two new tokens, and all else in its pass becomes NaN."""
        is_second = torch.arange(3, device=embeddings.device) == 1
        is_real = torch.arange(9, device=embeddings.device) >= 7
        return embeddings.masked_fill(~(is_second[:, None] & is_real)[..., None], torch.nan)

    served = serve("granite", kv_cache_tokens=256)
    for pages in served.model._pages:
        for tensor in pages:
            tensor.fill_(torch.nan)
    tables = own_tables(3, 2)
    past = made_up_batch([range(3)], tables[1:], VOCABULARY)
    served.run(past)
    batch = made_up_batch([range(9), range(3, 5), range(1)], tables, VOCABULARY)
    with served.network.get_input_embeddings().register_forward_hook(spoil):
        logits, _, _ = served.run(batch)
    assert logits.isnan().any(1).tolist() == [True] * 9 + [False] * 2 + [True]
    served.check(logits[9:11], np.append(past.token_ids, batch.token_ids[9:11]))


def test_a_model_that_padding_misleads_is_served_without_it(serve, caplog):
    def count_on_from_the_first(_, args, kwargs):
        if (given := kwargs.get("position_ids")) is not None:
            steps = torch.arange(given.shape[1], device=given.device)
            kwargs["position_ids"] = given[:, :1] + steps
        return args, kwargs

    def change(network):
        network.register_forward_pre_hook(count_on_from_the_first, with_kwargs=True)

    served = serve("gpt2", change)
    assert "will not share a pass" in caplog.text
    batch = made_up_batch([range(40), range(5)], own_tables(2, 3), VOCABULARY)
    logits, num_passes, _ = served.run(wanting_last_logits(batch))
    assert num_passes == 2
    served.check(logits[1:], batch.token_ids[40:])


def test_a_cache_that_leaves_no_room_for_a_step_is_refused(serve):
    with pytest.raises(StartupError, match="no room for a KV cache of 1000000 tokens"):
        serve("gpt2", kv_cache_tokens=10**6)
