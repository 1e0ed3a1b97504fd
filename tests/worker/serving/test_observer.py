import asyncio
import logging
import time
from unittest import mock

import pytest

from tokenmill.broker.footprint import Footprint
from tokenmill.broker.store import StoreUnavailable
from tokenmill.events import Token
from tokenmill.jobs import Job, Lane, Status
from tokenmill.params import SamplingParams
from tokenmill_worker.interface import EngineStats
from tokenmill_worker.serving.leases import JobLease
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.telemetry.job_stats import Histogram, JobStats
from tokenmill_worker.telemetry.summary import Reading, log_summary

PARAMS = SamplingParams(max_tokens=8, seed=0)


def claim(observer, *, age=0.0, log=(), failed_over=False):
    job = Job(id="job", prompts=[[1]], params=PARAMS, created_at=time.time() - age)
    lease = JobLease(job, "lease", 0, Footprint.of(job))
    lease.replay(log)
    observer.on_claim(lease, failed_over=failed_over)
    return lease


def step(observer, at, lease, choices):
    with mock.patch("time.monotonic", return_value=at):
        observer.on_step([(lease, Token(choice, 1, "a")) for choice in choices])


def test_a_bound_belongs_to_its_own_bucket():
    histogram = Histogram([1, 2])
    for value in (0, 1, 1.5, 2, 9):
        histogram.observe(value)
    assert (histogram.counts, histogram.total) == ([2, 2, 1], 13.5)


def test_gaps_are_those_of_each_choice_and_accepted_drafts_add_none():
    observer = Observer("w", None)
    lease = claim(observer, age=100)
    step(observer, 10.0, lease, [0])
    step(observer, 11.0, lease, [0, 0, 0, 1])
    step(observer, 13.0, lease, [1])
    step(observer, 17.0, lease, [0, 1])
    stats = observer.stats
    assert (sum(stats.token_gap_seconds.counts), stats.token_gap_seconds.total) == (
        4,
        1 + 2 + 6 + 4,
    )
    assert (sum(stats.batch_size.counts), stats.batch_size.total) == (4, 6)
    first = stats.first_token_seconds[Lane.INTERACTIVE]
    assert sum(first.counts) == 1 and first.total >= 100


def test_a_resumed_job_has_no_second_wait_or_first_token():
    observer = Observer("w", None)
    step(observer, 1.0, claim(observer, log=[Token(0, 1, "a")], failed_over=True), [0])
    stats = observer.stats
    assert not any(stats.first_token_seconds[Lane.INTERACTIVE].counts)
    assert not any(stats.queue_seconds[Lane.INTERACTIVE].counts)
    assert stats.failovers == 1


def test_a_front_end_whose_clock_is_ahead_makes_no_negative_time():
    observer = Observer("w", None)
    claim(observer, age=-1000)
    assert observer.stats.queue_seconds[Lane.INTERACTIVE].total == 0


@pytest.mark.parametrize(
    ("answer", "counted"),
    [
        (Status.EXPIRED, [Status.EXPIRED]),
        (None, [Status.CANCELLED]),
        (Status.COMPLETED, []),
        (Status.QUEUED, []),
        (StoreUnavailable(), []),
    ],
)
async def test_a_lost_lease_is_an_ending_only_if_no_other_worker_counts_it(answer, counted):
    observer = Observer("w", None)
    lease = claim(observer)
    running = asyncio.create_task(observer.run(mock.AsyncMock(side_effect=[answer])))
    observer.on_release([lease])
    await asyncio.sleep(0)
    step(observer, 1.0, lease, [0])  # of the step that was under way
    assert not running.done()
    running.cancel()
    assert [status for status, count in observer.stats.endings.items() if count] == counted
    assert not any(observer.stats.batch_size.counts)


def test_a_summary_covers_its_own_period_and_an_idle_one_has_none(caplog):
    caplog.set_level(logging.INFO)
    engine, jobs = EngineStats(steps=5, generated_tokens=999, prompt_tokens=50), JobStats()
    jobs.token_gap_seconds.observe(9)
    start = Reading.of(engine, jobs, 0)
    engine.steps, engine.generated_tokens, engine.prompt_tokens = 9, 1099, 90
    engine.cached_prompt_tokens, engine.running_sequences, engine.kv_usage = 10, 3, 0.5
    jobs.token_gap_seconds.observe(0.02)
    jobs.first_token_seconds[Lane.BATCH].observe(0.3)
    busy = Reading.of(engine, jobs, 10)
    log_summary(start, busy)
    log_summary(busy, Reading.of(engine, jobs, 20))
    assert caplog.messages == [
        "10.0 output and 4.0 prompt tokens/s, first token 300 ms, token gap 20.0 ms, "
        "3 running, 0 waiting, KV 50%, prefix hits 25%"
    ]
