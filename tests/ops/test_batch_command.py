"""`tokenmill batch` as a user runs it."""

import hashlib
import io
import json
import re
import signal
import subprocess

import pytest
from rich.console import Console
from typer.testing import CliRunner

from harness.scripted import script_text
from harness.waiting import free_port
from tests.api.batches.rig import CHAT, COMPLETIONS, jsonl, row, text_of
from tests.ops.batching import Sent, batch_fleet, read, read_table, run, save_table
from tests.ops.serving import TOKENMILL, environment
from tokenmill.errors import StartupError
from tokenmill_ops.batch.client import Client
from tokenmill_ops.batch.meter import Meter, describe
from tokenmill_ops.batch.run import run_batch
from tokenmill_ops.cli import build_app


@pytest.fixture(scope="module")
def mill(tmp_path_factory, card):
    with batch_fleet(tmp_path_factory.mktemp("batch-command"), card) as fleet:
        yield fleet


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


def test_a_run_that_saw_no_reply_finds_its_batch_also_after_an_edit(mill, tmp_path, monkeypatch):
    created, create = [], Client.create

    def lose_reply(*arguments):
        created.append(create(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "create", lose_reply)
    assert [run(mill.api.url, tmp_path, jsonl([row(name)])) for name in "aab"] == [130] * 3
    assert created[0] == created[1] == created[2]
    monkeypatch.undo()
    assert run(mill.api.url, tmp_path, jsonl([row("b")])) == 0
    assert [text_of(line) for line in read(tmp_path / "out.jsonl")] == ["b"]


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


@pytest.mark.parametrize("suffix", [".tmp", ".batch", ".batch.tmp", ".unused", ".lock"])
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


MOOD = {"type": "object", "properties": {"mood": {"type": "string"}, "score": {"type": "number"}}}


@pytest.fixture
def ask(mill, tmp_path, monkeypatch):
    """Runs the command on in.csv. Returns its status, what it said, and the rows that it sent."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mood.json").write_text(json.dumps(MOOD))
    sent = Sent(monkeypatch)

    def ask(*flags, prompt="Mood of: {text}", **variables):
        words = ["batch", "in.csv", "--prompt", prompt, "-o", "out.csv", "--temperature=0", *flags]
        variables |= {"TOKENMILL_URL": mill.api.url, "TOKENMILL_API_KEY": "key"}
        result = CliRunner().invoke(build_app(), words, env=variables, catch_exceptions=False)
        return result.exit_code, result.stderr, sent.take()

    return ask


def mood(word, score=1):
    return script_text(json.dumps({"mood": word, "score": score}, ensure_ascii=False))


def test_a_table_gets_the_schemas_fields_and_its_truncated_rows_are_counted(ask, tmp_path):
    texts = [mood("glad é", -0.5), mood("very " * 40), mood("=1+1")]
    save_table("in.csv", [["mood", "text"], *(["-3", text] for text in texts)], delimiter=";")
    status, said, _ = ask("--schema=mood.json", "--max-tokens=30", "--decimal-comma")
    assert status == 1 and "2 of 3 rows completed, 0 failed, 1 truncated" in said
    header, *rows = read_table("out.csv", delimiter=";")
    assert header == ["mood", "text", "mood_2", "score_2", "batch_error_2", "batch_request_2"]
    assert [each[:2] for each in rows] == [["-3", text] for text in texts]
    assert [each[2:4] for each in rows] == [["glad é", "-0,5"], ["", ""], ["'=1+1", "1"]]
    assert rows[1][4].startswith("Truncated")

    status, _, sent = ask(TOKENMILL_SCHEMA="mood.json", TOKENMILL_MAX_TOKENS="99")
    assert (status, sent) == (0, ["row 3"])
    _, *again = read_table("out.csv", delimiter=";")
    assert again[::2] == rows[::2] and again[1][2] == "very " * 40

    assert ask(prompt="{text}")[::2] == (0, ["row 2", "row 3", "row 4"])
    assert read_table("out.old-1.csv", delimiter=";")[1:] == again
    assert ask("--schema=mood.json")[::2] == (0, [])
    assert read_table("out.csv", delimiter=";")[1:] == again


def test_answers_follow_their_rows_through_edits_and_a_spreadsheet(ask, tmp_path):
    a, b, c, d = map(script_text, ["a\0", *"bcd"])
    too_long = "word " * 9000
    save_table("in.csv", [["id", "text"], ["007", a], ["2", too_long], ["3", b], ["4", b]])
    status, said, _ = ask()
    assert status == 1 and "The first is row 3: " in said
    header, *rows = read_table("out.csv")
    assert header == ["id", "text", "answer", "batch_error", "batch_request"]
    assert read_table("out.errors.csv") == [header, rows[1]] and "context" in rows[1][3]

    rows[0][0], rows[0][2] = "7", "corrected"
    saved = [["note", *header], *(["seen", *each] for each in reversed(rows))]
    save_table("out.csv", saved, delimiter=";")
    save_table("in.csv", [["id", "text"], ["5", d], ["4", b], ["2", c], ["007", a], ["3", b]])
    assert ask()[::2] == (0, ["row 2", "row 4"])
    answers = [(each[0], each[2]) for each in read_table("out.csv")[1:]]
    assert answers == [("5", "d"), ("4", "b"), ("2", "c"), ("007", "corrected"), ("3", "b")]
    assert read_table("out.old-1.csv", delimiter=";") == saved
    assert not (tmp_path / "out.errors.csv").exists() and not (tmp_path / "out.csv.unused").exists()

    status, said, sent = ask(prompt="Tone of: {text}")
    assert len(sent) == 5 and "fit no row now: 5," in said
    assert ask()[::2] == (0, [])
    assert read_table("out.csv")[4][2] == "corrected"


def test_a_failed_row_that_was_answered_by_hand_is_kept(ask):
    save_table("in.csv", [["text"], ["word " * 9000]])
    assert ask()[0] == 1
    header, failed = read_table("out.csv")
    save_table("out.csv", [header, [failed[0], "mine", *failed[2:]]])
    assert ask()[::2] == (0, [])
    assert read_table("out.csv")[1][1:3] == ["mine", ""]


def test_a_row_that_asks_nothing_keeps_its_place_and_is_not_run(ask, tmp_path):
    save_table("in.csv", [["id", "text"], ["unit"], ["1", script_text("a")]])
    status, said, sent = ask()
    assert (status, sent) == (0, ["row 3"]) and "1 had nothing in the prompt's columns" in said
    assert ask()[::2] == (0, [])
    assert [(each[0], each[2]) for each in read_table("out.csv")[1:]] == [("unit", ""), ("1", "a")]
    assert [path.name for path in tmp_path.glob("out*")] == ["out.csv"]


def test_rows_that_ask_the_same_keep_their_own_answers_and_a_cleared_one_runs_again(ask):
    same, silent = script_text("fine"), script_text(" ")
    rows = [["1", same], ["2", silent], ["3", same], ["4", script_text("b")]]
    save_table("in.csv", [["id", "text"], *rows])
    assert ask()[0] == 0
    header, *written = read_table("out.csv")
    written[2][2], written[3][2] = "corrected", ""
    save_table("out.csv", [header, *reversed(written)])
    assert ask()[::2] == (0, ["row 5"])
    assert [each[2] for each in read_table("out.csv")[1:]] == ["fine", " ", "corrected", "b"]
    save_table("in.csv", [["id", "text"], rows[2]])
    assert ask()[::2] == (0, [])
    assert read_table("out.csv")[1][2] == "corrected"


def test_a_table_that_cannot_work_is_refused_before_the_upload(ask, tmp_path, monkeypatch):
    save_table("in.csv", [["text"], [script_text("a")]])
    assert ask()[0] == 0
    monkeypatch.setattr(Client, "upload", None)
    with pytest.raises(StartupError, match=r"no column 'txet'.*Did you mean {text}"):
        ask(prompt="{txet}")
    with pytest.raises(StartupError, match=r"has no model 'huge'. Give --model one of: "):
        ask("--model=huge")
    without_answers = [[each[0], *each[2:]] for each in read_table("out.csv")]
    for cause, rows in (("lost its column 'answer'", without_answers), ("no column", [["a"]])):
        save_table("out.csv", rows)
        with pytest.raises(StartupError, match=f"out.csv is in the way: it has {cause}"):
            ask()
        assert read_table("out.csv") == rows
