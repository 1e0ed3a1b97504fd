"""A pool's workers when some of them cannot start."""

import socket
import sys
from types import SimpleNamespace

import pytest

from harness.waiting import wait_for
from tokenmill.broker.fleet import LaneState, PoolState
from tokenmill.jobs import Lane
from tokenmill_ops.autoscaler import Policy
from tokenmill_ops.supervisor.child import CAUSE_DESCRIPTOR_VARIABLE, Service
from tokenmill_ops.supervisor.pool import WorkerPool

SOUND = Service("sound", ["sleep", "600"])
REFUSAL = f"import os; os.write(int(os.environ['{CAUSE_DESCRIPTOR_VARIABLE}']), b'no room')"
BROKEN = Service("broken", [sys.executable, "-c", REFUSAL])


@pytest.fixture
def pool():
    pool = WorkerPool("model", "pool", [SOUND, BROKEN], Policy(0, 2, 600), 1, 600)
    yield pool
    for child in pool.children:
        child.kill()


def state(jobs, *serving):
    host = socket.gethostname()
    workers = [SimpleNamespace(host=host, pid=each.pid, max_batch=1) for each in serving]
    return PoolState(workers, [LaneState(Lane.INTERACTIVE, jobs, jobs, 5)])


def test_a_worker_that_cannot_start_beside_one_that_serves_is_retried_and_is_not_loading(pool):
    pool.observe(state(4))
    pool.resize()
    sound, broken = pool.children
    sound.tend()
    broken.tend()
    pool.observe(state(4, sound))
    assert pool._demand(state(0, sound), 0).loading_workers == 1
    wait_for(lambda: broken.tend() or broken.pid is None)
    wait_for(lambda: broken.tend() or broken.pid)
    assert pool._demand(state(0, sound), 0).loading_workers == 0


def test_unserved_jobs_call_for_a_first_worker_and_for_no_second(pool):
    def unserved(*serving):
        return PoolState(state(0, *serving).workers, [LaneState(Lane.BATCH, 5, 5, 60, unserved=5)])

    assert pool._demand(unserved(), 0).waiting_jobs == 5
    pool.observe(state(1))
    pool.resize()
    pool.children[0].tend()
    pool.observe(unserved(pool.children[0]))
    assert pool._demand(unserved(pool.children[0]), 0).waiting_jobs == 0


@pytest.mark.parametrize(("fewest", "jobs", "left"), [(0, 0, 1), (0, 4, 2), (2, 0, 2)])
def test_a_drained_worker_is_replaced_only_if_it_is_needed(fewest, jobs, left, caplog):
    drained = Service("drained", ["/bin/sh", "-c", "exit 0"], may_retire=True)
    pool = WorkerPool("model", "pool", [drained, SOUND], Policy(fewest, 2, 600), 1, 600)
    pool.observe(state(4))
    pool.resize()
    first, second = pool.children
    wait_for(lambda: first.tend() or first.has_stopped)
    pool.resize()
    pool.observe(state(jobs))
    pool.resize()
    assert len(pool.active) == left and second in pool.active
    assert "restarting" not in caplog.text
