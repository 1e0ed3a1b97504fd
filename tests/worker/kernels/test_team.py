import threading

import numpy as np
import pytest

from tokenmill_worker.kernels.cpu.jit import kernel
from tokenmill_worker.kernels.cpu.team import Team, claim, finish


@kernel
def count_visits(progress, thread, visits):
    item = claim(progress)
    while item >= 0:
        visits[item] += 1
        finish(progress, 1)
        item = claim(progress)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_item_is_done_once_before_run_returns(threads):
    team = Team(threads)
    for items in [0, 1, 3, 50_000] * 10:
        visits = np.zeros(items, np.int64)
        team.run(count_visits, items, visits)
        assert (visits == 1).all()


def test_run_does_not_wait_for_a_thread_that_holds_no_item():
    released, returned = threading.Event(), threading.Event()

    def stalled_elsewhere(progress, thread, visits):
        if thread:
            released.wait(30)
        count_visits(progress, thread, visits)
        if thread:
            returned.set()

    visits = np.zeros(100, np.int64)
    Team(2).run(stalled_elsewhere, len(visits), visits)
    assert not returned.is_set()
    released.set()
    assert returned.wait(30)
    assert (visits == 1).all()


def test_threads_end_with_their_team():
    before = set(threading.enumerate())
    team = Team(3)
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    del team
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()
