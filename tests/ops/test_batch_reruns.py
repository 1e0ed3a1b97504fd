"""`tokenmill batch` run again: a good row is never lost, nor paid for twice."""

import hashlib
import json
import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.api.batches import rig
from tests.api.batches.rig import CHAT, COMPLETIONS, RESPONSES, jsonl, row, text_of
from tests.ops import batching
from tests.ops.batching import read
from tokenmill.errors import StartupError
from tokenmill_ops.batch.meter import Meter
from tokenmill_ops.batch.paths import locked

LONG = json.dumps({"mood": "very " * 20})


@pytest.fixture(scope="module")
def mill(tmp_path_factory, card):
    with batching.batch_fleet(tmp_path_factory.mktemp("batch-reruns"), card) as fleet:
        yield fleet


@pytest.fixture
def run(mill, tmp_path, monkeypatch):
    """Returns the exit status, and the ids of the rows that were sent."""
    sent = batching.Sent(monkeypatch)

    def run(rows, **options):
        return batching.run(mill.api.url, tmp_path, jsonl(rows), **options), sent.take()

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def client(mill):
    return mill.client(api_key="key")


@contextmanager
def at_each_poll(action):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Meter, "show", lambda _, batch: action(batch))
        yield


def interrupt_at(completed):
    def interrupt(batch):
        if batch["request_counts"]["completed"] >= completed:
            raise KeyboardInterrupt

    return at_each_poll(interrupt)


@contextmanager
def frozen(mill):
    mill.workers[0].freeze()
    try:
        yield
    finally:
        mill.workers[0].thaw()


def texts(path):
    return [text_of(line) for line in read(path) if not line["error"]]


def test_297_good_rows_outlast_a_cancelled_run_and_only_3_run_again(mill, client, run, out, capsys):
    names, bad = [str(n) for n in range(300)], ["7", "150", "299"]
    assert run([row(name, temperature=-(name in bad)) for name in names]) == (1, names)
    assert "297 of 300 rows completed, 3 failed, 0 truncated" in capsys.readouterr().err
    good = [line for line in read(out) if not line["error"]]

    def cancel(batch):
        if batch["status"] in ("validating", "in_progress"):
            client.batches.cancel(batch["id"])

    mended = [row(name) for name in names]
    with frozen(mill), at_each_poll(cancel):
        assert run(mended) == (1, bad)
    assert [line for line in read(out) if not line["error"]] == good and len(good) == 297

    assert run(mended) == (0, bad)
    assert texts(out) == names
    assert [line for line in read(out) if line["custom_id"] not in bad] == good
    assert run(mended) == (0, [])
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_batch_that_was_cancelled_meanwhile_is_run_again_at_once(mill, client, run, out):
    assert run([row("a")]) == (0, ["a"])
    with frozen(mill), interrupt_at(0):
        assert run([row("a"), row("b")]) == (130, ["b"])
        assert texts(out) == ["a"]
        batch = client.batches.cancel(client.batches.list(limit=1).data[0].id)
        rig.wait_for_batch(client, batch)
    assert run([row("a"), row("b")]) == (0, ["b"])
    assert texts(out) == ["a", "b"]


@pytest.mark.parametrize(
    ("url", "limit", "shape"),
    [
        (CHAT, "max_tokens", {"response_format": {"type": "json_object"}}),
        (
            CHAT,
            "max_completion_tokens",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {}},
                }
            },
        ),
        (RESPONSES, "max_output_tokens", {"text": {"format": {"type": "json_object"}}}),
    ],
)
def test_rows_cut_under_a_schema_are_counted_and_run_again(run, out, capsys, url, limit, shape):
    def rows(tokens):
        options = {"url": url, limit: tokens, **shape}
        return [row("short", "{}", **options), row("long", LONG, **options)]

    assert run(rows(16)) == (1, ["short", "long"])
    said = capsys.readouterr().err
    assert "1 of 2 rows completed, 0 failed, 1 truncated" in said and "first is 'long'" in said
    assert run(rows(99)) == (0, ["long"])
    assert texts(out) == ["{}", LONG]


def test_free_text_at_its_limit_is_counted_and_stands_until_the_limit_changes(run, capsys):
    def rows(tokens):
        return [row("a", LONG, max_tokens=tokens)]

    assert [run(rows(5)), run(rows(5))] == [(0, ["a"]), (0, [])]
    assert capsys.readouterr().err.count("0 failed, 1 truncated") == 2
    assert [run(rows(tokens))[1] for tokens in (99, 50, 6)] == [["a"], [], ["a"]]


def test_any_edits_run_each_request_once_and_lose_no_result(run, out):
    chance, paid = random.Random(1), {}
    for _ in range(6):
        asked = [(name, name + chance.choice("xy")) for name in chance.sample("abcdef", 4)]
        assert run([row(*each) for each in asked]) == (0, [a for a, b in asked if b not in paid])
        assert texts(out) == [answer for _, answer in asked]
        paid = {text_of(line): line for line in read(out)} | paid
        kept = [line for path in out.parent.glob("out.*") for line in read(path)]
        assert sorted(kept, key=text_of) == sorted(paid.values(), key=text_of)


def test_another_spelling_of_a_request_is_the_same_request(run):
    assert run([row("a")]) == (0, ["a"])
    body = dict(reversed(row("a", temperature=0.0)["body"].items()))
    assert run([{"body": json.dumps(body), "custom_id": "a"}]) == (0, [])


def test_an_edit_cancels_a_running_batch_and_keeps_its_finished_rows(client, run, out):
    a, b = row("a", url=COMPLETIONS), row("b", url=COMPLETIONS)
    with interrupt_at(2):
        assert run([a, b, rig.endless_row("c")]) == (130, ["a", "b", "c"])
    [first] = client.batches.list(limit=1).data
    edited = [row("c", url=COMPLETIONS), row("b", "new", url=COMPLETIONS), a]
    assert run(edited) == (0, ["c", "b"])
    assert client.batches.retrieve(first.id).status == "cancelled"
    assert texts(out) == ["c", "new", "a"] and texts(Path(f"{out}.unused")) == ["b"]


def test_added_rows_wait_for_a_running_batch_which_is_saved_before_they_run(run, out, monkeypatch):
    with interrupt_at(0):
        assert run([row("a")]) == (130, ["a"])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(batching.Client, "upload", interrupt)
        assert run([row("b"), row("a")]) == (130, [])
    assert run([row("b"), row("a")]) == (0, ["b"])
    assert texts(out) == ["b", "a"] and not Path(f"{out}.unused").exists()


@pytest.mark.parametrize("step", ["out.jsonl.unused", "out.errors.jsonl", "out.jsonl"])
def test_a_run_that_dies_while_it_saves_loses_nothing(run, out, monkeypatch, step):
    assert run([row("a"), row("b")])[0] == 0
    before, replace = out.read_bytes(), Path.replace

    def die(draft, path):
        if path.name == step:
            raise KeyboardInterrupt
        return replace(draft, path)

    edited = [row("a", "new"), row("b"), row("c", temperature=-1)]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        assert run(edited) == (130, ["a", "c"])
    assert out.read_bytes() == before
    assert run(edited) == (1, [])
    assert texts(out) == ["new", "b"] and texts(Path(f"{out}.unused")) == ["a"]


def test_fresh_runs_every_row_once_and_keeps_the_old_output(run, out):
    rows = [row("a"), row("b")]
    assert run(rows) == (0, ["a", "b"])
    before = out.read_bytes()
    with interrupt_at(0):
        assert run(rows, is_fresh=True) == (130, ["a", "b"])
    assert run(rows, is_fresh=True) == (0, [])
    assert out.with_name("out.old-1.jsonl").read_bytes() == before != out.read_bytes()
    assert texts(out) == ["a", "b"]


@pytest.mark.parametrize("has_input", [True, False])
def test_an_output_of_release_1_is_resumed(client, run, out, capsys, has_input):
    batch = rig.run_batch(client, [row("a"), row("b", temperature=-1), row("c")])
    files = [
        client.files.content(each).content for each in (batch.output_file_id, batch.error_file_id)
    ]
    out.write_bytes(b"".join(sorted(b"".join(files).splitlines(keepends=True))))
    if not has_input:
        client.files.delete(batch.input_file_id)
    assert run([row("a"), row("b"), row("c", "new")]) == (0, ["b", "c"] if has_input else ["b"])
    assert texts(out) == ["a", "b", "new" if has_input else "c"]
    assert ("matched by custom_id alone" in capsys.readouterr().err) != has_input


def test_a_batch_that_release_1_started_is_collected(client, run, out):
    content = jsonl([row("a")])
    batch = rig.run_batch(client, content)
    client.files.delete(batch.input_file_id)
    digest = f"{hashlib.sha256(content).hexdigest()} {CHAT}"
    Path(f"{out}.batch").write_text(json.dumps({"digest": digest, "batch_id": batch.id}))
    assert run([row("a")]) == (0, [])
    assert texts(out) == ["a"]


@pytest.mark.parametrize("content", [b"my notes\n", jsonl([row("a")]), b"\xff\xfe"])
def test_an_unrelated_file_is_not_replaced(run, out, content):
    out.write_bytes(content)
    with pytest.raises(StartupError, match=r"in the way: line 1 is not a result.*--fresh"):
        run([row("a")])
    assert run([row("a")], is_fresh=True) == (0, ["a"])
    assert out.with_name("out.old-1.jsonl").read_bytes() == content


def test_two_runs_cannot_share_an_output(run, out):
    with locked(out), pytest.raises(StartupError, match="another `tokenmill batch` is writing"):
        run([row("a")])
