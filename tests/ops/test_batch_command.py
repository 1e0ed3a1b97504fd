"""`tokenmill batch` as a user runs it."""

import hashlib
import io
import json
import re
import signal
import subprocess

import pytest
from rich.console import Console

from harness.fleet import Fleet
from harness.waiting import free_port
from tests.api.batches.rig import CHAT, COMPLETIONS, jsonl, row, start_chores, text_of
from tests.ops.serving import TOKENMILL, environment
from tokenmill.errors import StartupError
from tokenmill_ops.batch.client import Client
from tokenmill_ops.batch.meter import Meter, describe
from tokenmill_ops.batch.run import run_batch


@pytest.fixture(scope="module")
def mill(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("batch-command"), card) as fleet:
        fleet.start_worker(wait=False)
        start_chores(fleet, wait=False)
        fleet.start_api(api_keys=["acme:key", "other:other-key"])
        yield fleet


def run(url, folder, content, *, key="key", output="out.jsonl"):
    (folder / "in.jsonl").write_bytes(content)
    with Client(url, key) as client:
        return run_batch(client, folder / "in.jsonl", folder / output, None, "24h")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_an_interrupted_run_reattaches_and_writes_results_in_order(mill, tmp_path):
    names = [str(number) for number in range(30, 0, -1)]
    (tmp_path / "my rows.jsonl").write_bytes(jsonl(map(row, names)).decode().encode("utf-16"))

    def start():
        words = [*TOKENMILL, "batch", "my rows.jsonl", "-o", "out.jsonl", "--url", mill.api.url]
        variables = environment(TOKENMILL_API_KEY="key")
        return subprocess.Popen(
            words, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True
        )

    mill.workers[0].freeze()
    with start() as first:
        [batch_id] = re.findall(r"batch_\w+", first.stderr.readline())
        first.send_signal(signal.SIGINT)
        assert (first.wait(), "reattach" in first.stderr.read()) == (130, True)
    mill.workers[0].thaw()
    with start() as second:
        said = second.stderr.read()
    assert second.returncode == 0 and f"Reattached to {batch_id}" in said and "30/30 rows" in said
    assert [text_of(line) for line in read(tmp_path / "out.jsonl")] == names
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my rows.jsonl", "out.jsonl"]
    batches = mill.client(api_key="key").batches.list()
    assert [batch.id for batch in batches if batch.request_counts.total == 30] == [batch_id]


def test_failed_rows_keep_their_places_and_are_pointed_out(mill, tmp_path, capsys):
    rows = [row(str(n), url=COMPLETIONS, temperature=-1 if n % 9 == 1 else 0) for n in range(20)]
    bare = [{"custom_id": each["custom_id"], "body": each["body"]} for each in rows]
    assert run(mill.api.url, tmp_path, jsonl(bare)) == 1
    lines = read(tmp_path / "out.jsonl")
    assert [line["custom_id"] for line in lines] == [str(n) for n in range(20)]
    assert read(tmp_path / "out.errors.jsonl") == [lines[1], lines[10], lines[19]]
    said = capsys.readouterr().err
    assert f"3 failed: see {tmp_path / 'out.errors.jsonl'}" in said and "temperature" in said

    assert run(mill.api.url, tmp_path, jsonl(bare[:1])) == 0
    assert not (tmp_path / "out.errors.jsonl").exists()


def test_a_run_that_saw_no_reply_finds_its_batch_and_a_changed_file_does_not(
    mill, tmp_path, monkeypatch
):
    created, create = [], Client.create

    def lose_reply(*arguments):
        created.append(create(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "create", lose_reply)
    assert [run(mill.api.url, tmp_path, jsonl([row(name)])) for name in "aab"] == [130] * 3
    assert created[0] == created[1] != created[2]


def test_another_key_does_not_cost_the_way_back_to_a_batch(mill, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Meter, "show", interrupt)
        assert run(mill.api.url, tmp_path, jsonl([row("a")])) == 130
    [batch_id] = re.findall(r"batch_\w+", capsys.readouterr().err)
    with pytest.raises(StartupError, match=f"{batch_id} was created with another URL or key"):
        run(mill.api.url, tmp_path, jsonl([row("a")]), key="other-key")
    assert run(mill.api.url, tmp_path, jsonl([row("a")])) == 0
    assert f"Reattached to {batch_id}" in capsys.readouterr().err


def test_a_bookmark_that_names_no_caller_opens(mill, tmp_path, capsys):
    content = jsonl([row("a")])
    digest = f"{hashlib.sha256(content).hexdigest()} {CHAT}"
    mark = {"version": 1, "digest": digest, "key": "0" * 32, "batch_id": "batch_gone"}
    (tmp_path / "out.jsonl.batch").write_text(json.dumps(mark))
    assert run(mill.api.url, tmp_path, content) == 0
    assert "no longer has batch_gone" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".tmp", ".batch", ".batch.tmp"])
def test_an_input_is_never_overwritten_by_a_working_file(mill, tmp_path, suffix):
    source = tmp_path / f"out{suffix}"
    source.write_bytes(jsonl([row("a")]))
    with Client(mill.api.url, "key") as client, pytest.raises(StartupError, match="overwrite"):
        run_batch(client, source, tmp_path / "out", None, "24h")


def test_an_unreadable_file_is_reported_by_line(mill, tmp_path, capsys):
    assert run(mill.api.url, tmp_path, jsonl([row("[red]"), row("b"), row("[red]")])) == 1
    assert "Line 3 repeats the 'custom_id' '[red]' of line 1." in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("TOKENMILL_API_KEY", {"key": None}),
        ("cannot reach", {"url": None}),
        ("would overwrite", {"output": "in.jsonl"}),
        ("does not exist", {"output": "nowhere/out.jsonl"}),
        ("Line 1 starts a JSON array", {"content": b"[]"}),
    ],
)
def test_what_cannot_work_is_refused_before_the_upload(mill, tmp_path, cause, change):
    arguments = {"url": mill.api.url, "folder": tmp_path, "content": jsonl([row("a")])} | change
    arguments["url"] = arguments["url"] or f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StartupError, match=cause):
        run(**arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_the_bar_shows_the_rate_and_the_time_left():
    assert describe(1000, 2, 10_000, 2.5) == "1,000/10,000 rows, 2 failed, 2.5 rows/s, 1:00:00 left"
    console = Console(file=io.StringIO(), force_terminal=True, width=140)
    with Meter(console) as meter:
        for done in (10, 20):
            counts = {"completed": done, "failed": 0, "total": 40}
            meter.show({"status": "in_progress", "request_counts": counts})
    assert re.search(r"━.*20/40 rows, [\d,.]+ rows/s, \S+ left", console.file.getvalue())
