"""The engine as a worker builds it for a card, against transformers' plain pass in float32."""

from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support.checkpoints import make_checkpoint
from tests.worker.engine.driver import Run, ids_of, make_job, tokens_of
from tokenmill.catalog import open_model
from tokenmill.jobs import Status
from tokenmill_worker.engine import build
from tokenmill_worker.engine.passes import Forward
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
from tokenmill_worker.loading import loader
from tokenmill_worker.model.graphs import DecodeGraphs
from tokenmill_worker.sampling import sampler
from tokenmill_worker.selfcheck.comparison import Comparison
from tokenmill_worker.selfcheck.forward import Probe

MAX_BATCH = 4
SIZES = {"head_dim": 64, "max_position_embeddings": 2048}
WAYS_TO_SAMPLE = [
    {"temperature": 0, "logprobs": 3},
    {"top_k": 5, "logprobs": 0, "prompt_logprobs": 0},
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 2, "n": 2},
    {"temperature": 0.7, "min_p": 0.1, "logprobs": 1},
]


@pytest.fixture
def sizes(device):
    """The cache cannot hold two of the longest jobs. The interpreter takes a second for a step."""
    if device.type == "cuda":
        return SimpleNamespace(jobs=15, prompt=700, reply=200, cache=1024, step=640)
    return SimpleNamespace(jobs=5, prompt=29, reply=12, cache=64, step=16)


@pytest.fixture
def start(device, sizes, monkeypatch):
    """Without a card, the same code is handed a CPU, and leaves out the slow check at start."""
    load = loader.load_model
    if device.type != "cuda":
        on_cpu = SimpleNamespace(**vars(torch) | {"device": lambda _: device})
        monkeypatch.setattr(loader, "torch", on_cpu)
        monkeypatch.setattr(loader, "compute_dtype", lambda _: torch.float32)
        monkeypatch.setattr(loader, "_check_request", lambda *_: None)
        monkeypatch.setattr(Probe, "compare_triton", lambda _: [])
        monkeypatch.setattr(sampler, "compare_sampler", lambda *_: Comparison("", True, ""))
        monkeypatch.setattr(sampler, "tuned_kernels", lambda *_: TritonSampling("cpu", block=512))

        def load(card, **options):
            is_native = loader.why_not_native(card.config) is None
            return loader.load_model(card, **options | ({} if is_native else {"device": "cpu"}))

    def start(card, speculate="off"):
        settings = SimpleNamespace(  # WorkerSettings needs pydantic
            **dict.fromkeys(["max_model_len", "threads", "quantize", "prompt_tokens_per_stream"]),
            max_batch=MAX_BATCH,
            max_step_tokens=sizes.step,
            kv_cache_tokens=sizes.cache,
            gpu_memory_utilization=0.9,
            kernels="auto",
            speculate=speculate,
            trust_remote_code=False,
            logits_processor=[],
        )
        engine = build.build_engine(card, settings, "cuda", load)
        assert engine.stats.kernel_fallbacks == 0
        return engine

    return start


@pytest.fixture
def seen(monkeypatch):
    """Counts the passes that were launched ahead, and those that a graph took."""
    counts, launch, replay = Counter(), Forward.launch, DecodeGraphs.replay

    def counting_launch(forward, batch):
        counts["ahead"] += 1
        return launch(forward, batch)

    def counting_replay(graphs, batch):
        logits, is_mixed = replay(graphs, batch), len(batch.token_ids) >= len(batch.query_starts)
        counts["no graph" if logits is None else "mixed" if is_mixed else "decode"] += 1
        return logits

    monkeypatch.setattr(Forward, "launch", counting_launch)
    monkeypatch.setattr(DecodeGraphs, "replay", counting_replay)
    return counts


def run_workload(engine, card, sizes):
    """Jobs join a running batch. Their prompts begin alike, and one more is aborted midway."""
    random = Random(0)
    text, run = random.choices(range(256), k=sizes.prompt), Run(engine)
    for index in range(sizes.jobs):
        length = sizes.prompt if index % 3 == 0 else random.randint(1, sizes.prompt // 3)
        prompt = text[: length * 2 // 3] + random.choices(range(256), k=length - length * 2 // 3)
        params = WAYS_TO_SAMPLE[index % len(WAYS_TO_SAMPLE)] | {"seed": index, "ignore_eos": True}
        reply = random.randint(sizes.reply // 2, sizes.reply)
        run.add(make_job(card, prompt, id=str(index), max_tokens=reply, **params))
        if index == 0:
            engine.add(make_job(card, [1, 2], id="aborted", max_tokens=999, ignore_eos=True))
        run.step(random.randint(1, sizes.reply // 4))
    engine.abort("aborted")
    run.finish()
    return run


def assert_like_transformers(card, run, dtype):
    """Rounding decides near ties, so transformers reads our tokens and does not draw its own."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(card.folder, dtype=torch.float32)
    errors = []
    for job in run.jobs.values():
        log, [prompt], params = run.logs[job.id], job.prompts, job.params
        assert log[-1].status is Status.COMPLETED, log[-1].message
        for choice in range(params.n):
            ids = prompt + ids_of(log, choice)
            assert len(ids) == len(prompt) + params.max_tokens
            with torch.no_grad():
                rows = plain(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)
            entries = log[0].logprobs or [None] * (len(prompt) - 1)
            entries = [*entries, *(token.logprobs for token in tokens_of(log, choice))]
            for row, token_id, entry in zip(rows, ids[1:], entries, strict=True):
                if entry:
                    reported = torch.tensor([entry.logprob, *entry.top_logprobs])
                    errors += (reported - row[[token_id, *entry.top_ids]]).abs().tolist()
            if places := 1 if params.temperature == 0 else params.top_k:
                replies = rows[len(prompt) - 1 :]
                drawn = replies.gather(1, torch.tensor(ids[len(prompt) :])[:, None])
                errors += (replies.topk(places).values[:, -1:] - drawn).relu().flatten().tolist()
    # A row with the wrong keys or token is off by about 1.5, and bfloat16 alone by up to 0.25.
    most, mean = (1e-3, 1e-4) if dtype is torch.float32 else (0.5, 0.05)
    assert max(errors) < most and sum(errors) / len(errors) < mean


def assert_was_demanding(engine, sizes):
    stats = engine.stats
    assert stats.generated_tokens > sizes.jobs * sizes.reply // 2
    assert stats.preemptions and stats.cached_prompt_tokens and stats.logprob_rows


def test_a_native_model_with_graphs_and_overlap(start, sizes, seen, dtype, tmp_path):
    """Of the two layers, one has a window."""
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    card = open_model(str(make_checkpoint(tmp_path, "qwen2", **SIZES | heads)))
    engine = start(card)
    seen.clear()
    assert_like_transformers(card, run_workload(engine, card, sizes), dtype)
    assert_was_demanding(engine, sizes)
    assert seen["decode"] and seen["mixed"] and seen["ahead"] > engine.stats.steps / 2


def test_drafts_are_verified_in_graphs(start, sizes, seen, dtype, tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    card = open_model(str(make_checkpoint(tmp_path, "qwen3", **SIZES | heads)))
    engine = start(card, speculate="ngram")
    params = {"max_tokens": 2 * sizes.reply, "logprobs": 1, "allowed_token_ids": (7, 8)}
    run = Run(engine).add(make_job(card, [7, 8, 8] * 3, logit_bias={7: 2.0}, **params)).step()
    seen.clear()
    run.finish()
    assert_like_transformers(card, run, dtype)
    assert engine.stats.draft_tokens > engine.stats.accepted_draft_tokens > 0
    assert seen["mixed"] and not seen["no graph"]


def test_a_model_that_runs_through_transformers(start, sizes, seen, dtype, tmp_path):
    make_checkpoint(tmp_path)  # for its tokenizer
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 301}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 21}
    config = transformers.Gemma2Config(**SIZES | shape | heads, initializer_range=0.15)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(tmp_path)
    card = open_model(str(tmp_path))
    engine = start(card)
    assert_like_transformers(card, run_workload(engine, card, sizes), dtype)
    assert_was_demanding(engine, sizes)
    assert set(seen) == {"ahead"}
