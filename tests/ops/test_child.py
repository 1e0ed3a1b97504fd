import sys

import psutil
import pytest

from harness.waiting import wait_for, wait_for_equal
from tests.ops.serving import wait_until_gone
from tokenmill.errors import StartupError
from tokenmill_ops.supervisor.child import Child, Service, backoff_seconds, tokenmill_command


@pytest.fixture
def supervise():
    children = []

    def start(command, *, is_proven=False, **service):
        children.append(Child(Service("the part", command, **service), is_proven=is_proven))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        tend_until(child, lambda child=child: child.has_stopped)


def shell(script):
    return ["/bin/sh", "-c", script]


def tend_until(child, condition):
    return wait_for(lambda: child.tend() or condition())


def test_backoff_doubles_up_to_a_limit():
    assert [backoff_seconds(failures) for failures in (1, 2, 3, 9, 10**6)] == [0.25, 0.5, 1, 30, 30]


def test_a_log_that_cannot_be_made_does_not_end_the_supervisor(supervise, tmp_path, caplog):
    child = supervise(shell("exec sleep 60"), is_proven=True, log=tmp_path / "later" / "log")
    tend_until(child, lambda: "cannot start: [Errno 2]" in caplog.text)
    (tmp_path / "later").mkdir()
    assert tend_until(child, lambda: child.pid)


def test_a_proven_child_restarts_after_ever_longer_pauses(supervise, caplog):
    child = supervise(shell("exit 3"), is_proven=True)
    tend_until(child, lambda: caplog.text.count("restarting") == 2)
    assert [message for message in caplog.messages if "restarting" in message] == [
        f"restarting the part in {pause} s: it exited with status 3" for pause in (0.25, 0.5)
    ]


def test_a_child_that_cannot_start_gives_its_own_cause_and_prints_nothing(supervise, capfd):
    child = supervise(tokenmill_command("worker", "--threads=0"))
    with pytest.raises(StartupError, match=r"^--threads .* greater than or equal to 1$"):
        tend_until(child, lambda: False)
    assert "--threads" not in capfd.readouterr().err


def test_a_logged_child_that_cannot_start_gives_its_last_line(supervise, tmp_path):
    child = supervise(shell("echo hello; echo disk is full; exit 1"), log=tmp_path / "log")
    with pytest.raises(StartupError, match=r"^the part exited with status 1: disk is full$"):
        tend_until(child, lambda: False)


@pytest.mark.parametrize(("end", "cause"), [("kill -9 $$", "by signal 9"), ("exit 1", "status 1")])
def test_a_child_that_crashes_while_starting_gets_three_tries(supervise, tmp_path, end, cause):
    child = supervise(shell(f'echo >> "$STARTS"; {end}'), variables={"STARTS": f"{tmp_path}/n"})
    with pytest.raises(StartupError, match=cause):
        tend_until(child, lambda: False)
    assert (tmp_path / "n").read_text() == "\n" * 3


def test_a_child_that_ignores_sigterm_is_killed_with_its_own_children(supervise):
    child = supervise(shell("trap '' TERM; sleep 600 & wait"), grace_seconds=0.1)
    process = psutil.Process(tend_until(child, lambda: child.pid))
    (grandchild,) = wait_for(process.children)
    child.stop()
    tend_until(child, lambda: child.has_stopped)
    wait_until_gone([process, grandchild])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes")
def test_a_child_starts_on_its_cores(supervise):
    child = supervise(shell("exec sleep 600"))
    child.cores = psutil.Process().cpu_affinity()[-1:]
    process = psutil.Process(tend_until(child, lambda: child.pid))
    wait_for_equal(process.name, "sleep", "the shell to be replaced")
    assert process.cpu_affinity() == child.cores
