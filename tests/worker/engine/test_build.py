"""What an engine makes of a worker's settings."""

import pytest

from harness.scripted import ScriptedModel
from tests.worker.engine.driver import Recorder, Run, content_of, make_engine, make_job, run_all
from tokenmill.settings import WorkerSettings
from tokenmill_worker.engine import build
from tokenmill_worker.sampling.sampler import create_sampler


@pytest.mark.parametrize(
    ("device", "flags", "prompt_tokens"),
    [
        ("cpu", {}, 24),
        ("cpu", {"max_step_tokens": 800}, 80),
        ("cpu", {"prompt_tokens_per_stream": 5}, 40),
        ("cpu", {"prompt_tokens_per_stream": 0}, 200),
        ("cuda", {}, 200),
        ("cuda", {"prompt_tokens_per_stream": 5}, 40),
    ],
)
def test_a_stream_waits_for_only_a_part_of_a_new_prompt(
    tiny, monkeypatch, device, flags, prompt_tokens
):
    monkeypatch.setattr(build, "create_sampler", lambda card, **_: create_sampler(card))
    model = Recorder(ScriptedModel(tiny))
    engine = build.build_engine(tiny, WorkerSettings(**flags), device, lambda *_, **__: model)
    stream = make_job(tiny, "a", id="stream", max_tokens=20, ignore_eos=True)
    long = make_job(tiny, [7] * 200, id="long")
    logs = Run(engine).add(stream).step().add(long).finish()
    assert max(len(batch.token_ids) for batch in model.batches) == 1 + prompt_tokens
    for job_id, log in run_all(make_engine(tiny), [stream, long]).items():
        assert content_of(logs[job_id]) == content_of(log)
