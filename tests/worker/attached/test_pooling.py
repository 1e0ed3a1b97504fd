"""Embedding and reranking with an adapter that a test directs. tests/engines has the real ones."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from harness import EMBEDDER, RERANKER
from tests.worker.attached.rig import pooled_by, pooling_job
from tokenmill.catalog import open_model
from tokenmill.engines import check_can_pool
from tokenmill.errors import StartupError
from tokenmill.pooler import Layer
from tokenmill_worker.attached.adapters.vllm_pooling import VllmPooling
from tokenmill_worker.attached.client import EngineError, Refusal
from tokenmill_worker.attached.pooling import calls
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter
from tokenmill_worker.attached.pooling.contract import PoolingContract
from tokenmill_worker.attached.pooling.engine import AttachedPoolingEngine

REFUSED, FAILING, HANGING, NAN = range(1, 5)


@pytest.fixture(scope="module")
def embedder():
    return open_model(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    return open_model(RERANKER)


def changed(card, **fields):
    return replace(card, pooler=msgspec.structs.replace(card.pooler, **fields))


class Directed(PoolingAdapter):
    """An input's first id chooses a fault, and else `value_of` its ids fills its vector."""

    context_flags = "--longer"

    def __init__(self, card, value_of=lambda token_ids: token_ids[0] - 100):
        super().__init__(None, card)
        self.calls, self.num_hung_up, self._value_of = [], 0, value_of

    async def check_task(self):
        pass

    async def _pool(self, inputs):
        self.calls.append(firsts := [each.token_ids[0] for each in inputs])
        if REFUSED in firsts or FAILING in firsts:
            raise (Refusal if REFUSED in firsts else EngineError)("no")
        if HANGING in firsts:
            try:
                await asyncio.Event().wait()
            finally:
                self.num_hung_up += 1
        values = [np.nan if ids[0] == NAN else self._value_of(ids) for ids, _ in inputs]
        return [np.full(self.pooler.width, value, np.float32) for value in values]


def engine_on(adapter, card):
    async def nothing():
        pass

    monitor = SimpleNamespace(run=nothing, confirm=nothing, lost=Future())
    return AttachedPoolingEngine(adapter, monitor, card, None)


async def logs_of(adapter, card, *jobs):
    return await asyncio.to_thread(pooled_by, engine_on(adapter, card), jobs)


@pytest.mark.parametrize(
    ("token_id", "params", "code", "num_tries"),
    [
        (REFUSED, {}, "engine_refused", 2),
        (FAILING, {}, "engine_error", 5),
        (NAN, {}, "invalid_logits", 1),
        (99, {"skipped_tokens": 1}, "engine_refused", 0),
    ],
)
async def test_a_job_fails_alone(embedder, monkeypatch, token_id, params, code, num_tries):
    monkeypatch.setattr(calls, "RETRY_SECONDS", (0, 0, 0))
    adapter = Directed(embedder)
    guilty, other = pooling_job("guilty", [[token_id, 0]], **params), pooling_job("other", [[101]])
    logs = await logs_of(adapter, embedder, guilty, other)
    assert [event.code for event in logs["guilty"]] == [code]
    assert logs["other"][0].vector and not logs["other"][1].code
    assert sum(token_id in call for call in adapter.calls) == num_tries


async def test_jobs_share_a_call(embedder):
    adapter = Directed(embedder)
    await logs_of(adapter, embedder, pooling_job("a", [[101], [102]]), pooling_job("b", [[103]]))
    assert adapter.calls == [[101, 103, 102]]


async def test_it_hangs_up_once_no_job_waits_for_a_call(embedder):
    engine = engine_on(adapter := Directed(embedder), embedder)
    for job_id in "ab":
        engine.add(pooling_job(job_id, [[HANGING]]))
    await asyncio.to_thread(engine.step)
    for job_id, num_hung_up in (("a", 0), ("b", 1)):
        await asyncio.to_thread(engine.abort, job_id)
        for _ in range(10):
            await asyncio.sleep(0)
        assert adapter.num_hung_up == num_hung_up


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"])
async def test_a_score_goes_through_the_models_activation(reranker, activation):
    card, logits = changed(reranker, activation=activation), [-90, -2, 0, 1, 900]
    job = pooling_job("a", [[100 + logit] for logit in logits])
    *scores, _ = (await logs_of(Directed(card), card, job))["a"]
    expected = getattr(torch.nn, activation)()(torch.tensor(logits, dtype=torch.float32))
    given = np.frombuffer(b"".join(each.vector for each in scores), "<f4")
    assert given == pytest.approx(expected.numpy(), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "fields", "value", "found"),
    [
        ("embedder", {"layers": ()}, 384**-0.5, ("norm", "FAILED")),
        ("reranker", {"activation": "Sigmoid"}, 0.5, ("scores", "FAILED")),
        ("reranker", {}, 0.5, ("scores", "warning")),
        ("embedder", {}, np.inf, ("task", "FAILED")),
    ],
)
async def test_the_contract_finds_values_that_are_wrong(request, model, fields, value, found):
    card = changed(request.getfixturevalue(model), **fields)

    async def detokenize(token_ids):
        return card.tokenizer.decode(token_ids)

    adapter, pooling = SimpleNamespace(detokenize=detokenize), Directed(card, lambda _: value)
    findings = await PoolingContract(adapter, card, 512, 60, pooling=pooling, flags="").check()
    assert [(it.subject, it.verdict) for it in findings if it.verdict != "ok"] == [found]


async def test_vllm_is_sent_no_text_that_stands_for_other_ids(reranker):
    adapter = VllmPooling(None, reranker)
    mill, suffix = map(reranker.tokenizer.token_id, ("mill", "##ing"))
    with pytest.raises(Refusal, match="only as text"):
        await adapter.pool([adapter.join([mill], [suffix])])


@pytest.mark.parametrize(
    ("engine", "fields", "reason"),
    [
        ("sglang", {}, "only vllm and llama.cpp"),
        ("trtllm", {}, "only vllm and llama.cpp"),
        ("vllm", {"modes": ("max",)}, "pools by max"),
        ("vllm", {"modes": ("cls", "mean")}, "pools by cls and mean"),
        ("vllm", {"layers": (Layer("LayerNorm"),)}, "LayerNorm"),
        ("vllm", {"layers": (Layer("Normalize"), Layer("Dense"))}, "Normalize"),
        ("llama.cpp", {"layers": (Layer("Dense"), Layer("Normalize"))}, "Dense"),
        ("vllm", {"pools_prompt": False, "prompts": {"query": "query: "}}, "include_prompt"),
        ("vllm", {"task": "rerank"}, "classifier"),
    ],
)
def test_a_model_that_an_engine_would_pool_otherwise_is_refused(embedder, engine, fields, reason):
    check_can_pool("builtin", card := changed(embedder, **fields))
    with pytest.raises(StartupError, match=reason):
        check_can_pool(engine, card)
