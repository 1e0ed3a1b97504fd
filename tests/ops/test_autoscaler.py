import itertools
import random
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill_ops.autoscaler import Demand, Policy, Scale, decide

TICK = 0.25
MAX_BATCH = 8


def simulate(policy, arrivals, *, seconds, cold_start=20.0, job_seconds=4.0, fits=MAX_BATCH):
    """The number of workers at each tick, and the jobs left. A worker holds `fits` jobs."""
    arrivals, queue, workers, scale, history = deque(sorted(arrivals)), deque(), [], Scale(), []
    for now in (tick * TICK for tick in range(int(seconds / TICK))):
        while arrivals and arrivals[0] <= now:
            queue.append(arrivals.popleft())
        serving = [jobs for ready_at, jobs in workers if ready_at <= now]
        for jobs in serving:
            jobs[:] = [job for job in jobs if job[1] > now]
            while queue and len(jobs) < fits:
                jobs.append((queue.popleft(), now + job_seconds))
        unfinished = len(queue) + sum(map(len, serving))
        age = now - min(queue, default=now)
        loading = len(workers) - len(serving)
        demand = Demand(unfinished, len(queue), age, len(serving), loading, MAX_BATCH)
        scale = decide(policy, scale, demand, now)
        while len(workers) > scale.workers:
            queue.extendleft(arrived_at for arrived_at, _ in workers.pop()[1])
        workers += [(now + cold_start, []) for _ in range(scale.workers - len(workers))]
        history.append(scale.workers)
    return history, unfinished + len(arrivals)


def steps(history):
    return [count for count, _ in itertools.groupby(history)]


def poisson(rate, seconds):
    generator = random.Random(0)
    times = itertools.accumulate(generator.expovariate(rate) for _ in itertools.count())
    return list(itertools.takewhile(lambda time: time < seconds, times))


@pytest.mark.parametrize(("jobs", "peak"), [(1, 1), (8, 1), (9, 2), (24, 3), (200, 6)])
def test_a_slow_cold_start_adds_no_worker_beyond_the_backlog(jobs, peak):
    history, left = simulate(Policy(0, 6, 10), [1.0] * jobs, seconds=200, cold_start=60)
    assert (max(history), history[-1], left) == (peak, 0, 0)


def test_the_first_job_wakes_a_worker_at_once():
    history, _ = simulate(Policy(0, 4, 10), [1.0], seconds=2)
    assert history.index(1) * TICK == 1.0


def test_a_burst_that_clears_quickly_adds_no_worker():
    history, left = simulate(Policy(1, 4, 10), [30.0] * 24, seconds=60, job_seconds=0.25)
    assert (steps(history), left) == ([1], 0)


def test_bursts_closer_than_the_idle_time_keep_their_workers():
    bursts = [start for start in range(0, 300, 30) for _ in range(40)]
    history, left = simulate(Policy(0, 2, 40), bursts, seconds=400)
    assert (steps(history), left) == ([1, 2, 0], 0)


def test_a_worker_goes_one_idle_period_after_its_last_job():
    history, _ = simulate(Policy(0, 1, 10), [0.0], seconds=60, cold_start=20, job_seconds=4)
    assert history.index(0) * TICK == pytest.approx(20 + 4 + 10, abs=TICK)


def test_a_steady_load_at_the_edge_of_one_worker_does_not_flap():
    history, _ = simulate(Policy(0, 2, 30), poisson(MAX_BATCH / 4.0, 900), seconds=900)
    assert steps(history) == [0, 1, 2]


def test_jobs_that_fill_a_worker_alone_still_scale_out_and_stay():
    arrivals = [2.0 * job for job in range(125)]
    history, left = simulate(Policy(0, 3, 30), arrivals, seconds=400, cold_start=2, fits=1)
    assert max(history) == 3
    assert steps(history[: int(250 / TICK)]) == [1, 2, 3]
    assert (history[-1], left) == (0, 0)


def test_one_reading_between_batches_at_most_doubles_the_pool():
    policy = Policy(0, 50, 30)
    scale = decide(policy, Scale((0.0, 0.0)), Demand(15, 14, 5.0, 2, 0, MAX_BATCH), now=9.0)
    assert scale.workers == 4


@given(
    bounds=st.lists(st.integers(0, 4), min_size=2, max_size=2).map(sorted).filter(any),
    idle_seconds=st.sampled_from([0, 3, 15]),
    cold_start=st.sampled_from([0, 5, 40]),
    fits=st.sampled_from([3, MAX_BATCH]),
    bursts=st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)), max_size=3),
)
def test_any_bursts_finish_within_bounds_and_without_flapping(
    bounds, idle_seconds, cold_start, fits, bursts
):
    arrivals = [start for start, jobs in bursts for _ in range(jobs)]
    policy = Policy(*bounds, idle_seconds)
    history, left = simulate(policy, arrivals, seconds=250, cold_start=cold_start, fits=fits)
    assert (left, history[-1]) == (0, policy.min_workers)
    assert policy.min_workers <= min(history) <= max(history) <= policy.max_workers
    rose_at = {}
    for tick, (before, after) in enumerate(itertools.pairwise([0, *history])):
        rose_at |= dict.fromkeys(range(before, after), tick * TICK)
        for worker in range(after, before):
            assert tick * TICK - rose_at[worker] >= cold_start + idle_seconds - TICK
