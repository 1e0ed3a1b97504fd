import io
import signal
import subprocess
import sys

import pytest
from rich.console import Console

from harness import MODEL
from harness.fleet import Fleet as RunningFleet
from harness.waiting import wait_for
from tokenmill.broker.fleet import WorkerReport
from tokenmill.errors import StartupError
from tokenmill_ops.status import Fleet, FleetReader, Model, Queue, render


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, card):
    """Three jobs, and no worker to take them."""
    with RunningFleet(tmp_path_factory.mktemp("keyed"), card) as fleet:
        fleet.start_api(api_keys=["acme:sesame"]).http.headers["authorization"] = "Bearer sesame"
        for _ in range(3):
            fleet.submit({"prompt": "a"})
        yield fleet


def command(url, *flags):
    return [sys.executable, "-m", "tokenmill_ops", "status", f"--url={url}", *flags]


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_it_shows_the_backlog(keyed):
    output = subprocess.check_output(command(f"{keyed.api.url}/v1/", "--api-key=sesame"), text=True)
    assert [MODEL, "0", "1", "0"] in rows(output)
    assert [MODEL, "background", "0", "3"] in [row[:4] for row in rows(output)]
    assert "No worker is running." in output


def test_it_reads_a_real_workers_report(scripted):
    with FleetReader(scripted.api.url, None) as reader:
        [worker] = wait_for(lambda: reader.read().workers)
    assert worker.pid == scripted.workers[0].pid


@pytest.mark.parametrize(
    ("path", "key", "cause"),
    [
        ("", None, "needs a valid key"),
        ("", "wrong", "needs a valid key"),
        ("", "sésame\n", "only visible ASCII"),
        ("/elsewhere", "sesame", "answered 404: Not Found"),
        ("/health?", "sesame", "did not answer as a tokenmill front end"),
    ],
)
def test_a_fault_is_named(keyed, path, key, cause):
    with pytest.raises(StartupError, match=cause), FleetReader(keyed.api.url + path, key) as reader:
        reader.read()


def test_the_servers_text_is_neither_markup_nor_escape_codes():
    name = "[/bold][red]x:smile:\x1b[2J"
    worker = WorkerReport(id=name, model=name, max_batch=32, running_sequences=8, kv_usage=0.25)
    fleet = Fleet([Model(name, 1, 2)], [Queue(name, name, 1500, 1200, 600)], [worker])
    console = Console(file=io.StringIO(), width=200)
    console.print(render(fleet, now=3 * 3600))
    output, shown = console.file.getvalue(), r"[/bold][red]x:smile:\x1b[2J"
    assert [shown, shown, "300", "1,200", "10", "min"] in rows(output)
    assert [shown, shown, "3", "h", "0", "0", "8/32", "25%", "0"] in rows(output)
    assert "\x1b" not in output


def test_watch_follows_changes_outlasts_the_server_and_ends_quietly(keyed):
    api = keyed.start_api()
    flags = command(api.url, "--watch", "--interval-seconds=0.1")
    with subprocess.Popen(flags, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("background" in line for line in process.stdout)
            api.kill()
            assert any("cannot reach" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            process.communicate()
            assert process.returncode == 0
        finally:
            process.kill()
            keyed.apis.insert(0, keyed.apis.pop())
