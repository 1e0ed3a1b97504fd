"""`keys`, `jobs`, `workers`, `models` and `usage`, against a front end and a worker."""

import subprocess
from datetime import date, timedelta
from typing import get_args

import httpx
import pytest

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for, wait_for_equal
from tests.ops.administering import Commands
from tests.ops.serving import TOKENMILL, environment
from tests.support.checkpoints import make_checkpoint
from tokenmill.jobs import Status
from tokenmill_ops.admin import session
from tokenmill_ops.commands.jobs import JobListSettings

HOSTILE = "[/bold][red]x:smile:\x1b[2J\nStatus"
SHOWN = r"[/bold][red]x:smile:\x1b[2J\nStatus"
NARROW_TERMINAL = {"TTY_COMPATIBLE": "1", "COLUMNS": "40", "NO_COLOR": "1"}
SHORT = {"model": MODEL, "prompt": "a", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tmp_path_factory, card):
    """The model `idle` has no worker."""
    folder = tmp_path_factory.mktemp("administered")
    with Fleet(folder, card) as fleet:
        models = [fleet.model, f"idle={make_checkpoint(folder / 'idle')}"]
        fleet.start_worker(wait=False)
        fleet.start_api(model=models, admin_keys=["root"], api_keys=["acme:a", "zeta:z", "many:m"])
        yield fleet


@pytest.fixture
def admin(running):
    return commands_with(running, "root")


def commands_with(fleet, key, **variables):
    return Commands(f"--url={fleet.api.url}/v1/", f"--api-key={key}", **variables)


def submit(fleet, key, model="idle", **fields):
    fleet.http.headers["authorization"] = f"Bearer {key}"
    return fleet.submit(SHORT | {"model": model}, **fields)


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_a_key_is_added_listed_and_revoked(running, admin):
    def status_with(key):
        return httpx.get(f"{running.api.url}/v1/models", headers={"x-api-key": key}).status_code

    added = admin.json("keys", "add", "new")
    assert (list(added), added["tenant"]) == (["id", "tenant", "key"], "new")
    second = dict(row for row in rows(admin.text("keys", "add", "new")) if len(row) == 2)
    assert status_with(added["key"]) == status_with(second["Key"]) == 200
    assert [key["id"] for key in admin.json("keys", "list")] == [added["id"], second["Id"]]
    assert [added["id"], "new"] in [row[:2] for row in rows(admin.text("keys", "list"))]
    assert added["key"] not in admin.failure("keys", "revoke", added["key"])
    assert admin.text("keys", "revoke", added["id"]) == f"Revoked {added['id']} of new.\n"
    assert (status_with(added["key"]), status_with(second["Key"])) == (401, 200)


def test_jobs_are_listed_across_pages_some_of_which_are_empty(running, admin, monkeypatch):
    newest_first = [submit(running, "m") for _ in range(9)][::-1]
    admin.text("jobs", "cancel", newest_first[-1])
    monkeypatch.setattr(session, "_PAGE_SIZE", 2)

    def ids(*flags):
        return [job["id"] for job in admin.json("jobs", "list", "--tenant=many", *flags)]

    assert sorted(everything := ids()) == sorted(newest_first)
    assert ids("--limit=5") == everything[:5]
    assert ids("--status=cancelled", "--limit=1") == newest_first[-1:]
    assert ids("--status=failed") == []
    for commands in (admin, commands_with(running, "root", **NARROW_TERMINAL)):
        table = rows(commands.text("jobs", "list"))
        assert [newest_first[0], "many", "idle", "queued"] in [row[:4] for row in table]


def test_every_status_can_be_asked_for():
    literal, _ = get_args(JobListSettings.model_fields["status"].annotation)
    assert set(get_args(literal)) == set(Status)


def test_a_job_is_shown_by_its_replys_id_with_its_text_as_text(running, admin):
    job_id = submit(running, "a", MODEL, metadata={HOSTILE: HOSTILE})
    reply_id = running.finish(job_id)["result"]["id"]
    output = admin.text("jobs", "show", reply_id)
    fields = {line[:12].strip(): line[13:] for line in output.splitlines()}
    assert (fields["Job"], fields["Status"], fields["Attempts"]) == (job_id, "completed", "1")
    assert all("UTC, after" in fields[label] for label in ("Started", "First token", "Ended"))
    assert fields["Metadata"] == f"{SHOWN} = {SHOWN}"
    assert admin.json("jobs", "show", job_id)["metadata"] == {HOSTILE: HOSTILE}
    assert "\x1b" not in output + admin.text("jobs", "show", job_id, "--format=json")
    assert "is completed" in admin.text("jobs", "cancel", reply_id)
    assert admin.json("jobs", "delete", reply_id)["id"] == job_id
    assert "404: There is no job" in admin.failure("jobs", "show", job_id)


def test_a_job_says_why_it_waits_and_why_it_ended(running, admin):
    job_id = submit(running, "a")
    assert ["Waiting", "no_worker:"] in [
        row[:2] for row in rows(admin.text("jobs", "show", job_id))
    ]
    assert admin.json("jobs", "cancel", job_id)["status"] == "cancelled"
    job_id = submit(running, "a", deadline_seconds=0.01)
    error = running.finish(job_id)["error"]
    assert f"{error['code']}: {error['message']}" in admin.text("jobs", "show", job_id)


def test_usage_is_everyones_for_an_admin_and_its_own_for_a_tenant(running, admin):
    for key in "azz":
        assert running.finish(submit(running, key, MODEL))["status"] == "completed"
    tenant = commands_with(running, "z", TOKENMILL_MODEL="meant=for/servers")
    own = tenant.json("usage")
    figures = ["requests", "prompt_tokens", "cached_tokens", "output_tokens"]
    assert list(own[0]) == ["tenant", "model", "day", *figures]
    assert {row["tenant"] for row in own} == {"zeta"}
    assert sum(row["output_tokens"] for row in own) == 6
    assert admin.json("usage", "--tenant=zeta") == tenant.json("usage", "--tenant=zeta") == own
    assert {"acme", "zeta"} <= {row["tenant"] for row in admin.json("usage")}
    assert "403" in tenant.failure("usage", "--tenant=acme")
    first, last = (date.fromisoformat(own[index]["day"]) for index in (0, -1))
    assert tenant.json("usage", f"--since={first}", f"--until={last}", f"--model={MODEL}") == own
    day = timedelta(days=1)
    for flag in (f"--since={last + day}", f"--until={first - day}", "--model=idle"):
        assert tenant.json("usage", flag) == []
    assert commands_with(running, "z", TOKENMILL_USAGE_MODEL="idle").json("usage") == []
    assert [str(first), "zeta", MODEL] in [row[:3] for row in rows(tenant.text("usage"))]


def test_a_model_is_added_from_a_relative_folder_and_removed(admin, tmp_path, monkeypatch):
    folder, name = make_checkpoint(tmp_path / "a, b"), "[red]org/..?#%41"
    monkeypatch.chdir(tmp_path)
    assert admin.json("models", "add", f"{name}=a, b")["source"] == str(folder.resolve())
    assert [name, "serving", "admin"] in [row[:3] for row in rows(admin.text("models", "list"))]
    assert name in admin.text("models", "remove", name)
    statuses = {model["id"]: model["status"] for model in admin.json("models", "list")}
    assert (statuses[name], statuses["idle"]) == ("removed", "serving")
    assert "no config.json" in admin.failure("models", "add", "empty=.")


@pytest.mark.parametrize(
    "words",
    [
        "keys add acme",
        "keys list",
        "keys revoke key_1",
        "jobs list",
        "jobs show job_1",
        "jobs cancel job_1",
        "jobs delete job_1",
        "workers drain w",
        "models add a=b",
        "models list",
        "models remove idle",
    ],
)
def test_a_tenants_key_administers_nothing(running, words):
    assert "403: This takes an admin key" in commands_with(running, "a").failure(*words.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["keys", "add", HOSTILE], "'tenant' takes up to 64"),
        (["keys", "add", "\udce9"], "answered 400"),
        (["jobs", "delete", ".."], "There is no job '..'"),
        (["jobs", "show", ""], "is empty"),
        (["jobs", "list", "--status=done"], "--status (TOKENMILL_STATUS): input should be"),
        (["jobs", "list", "--tenant=a&b=\udce9"], "'tenant' takes"),
        (["workers", "drain", "\x1b[2J"], r"no live worker '\x1b[2J'"),
        (["models", "remove", "absent"], "404"),
        (["models", "add", "name="], "must be [NAME=]SOURCE"),
        (["usage", "--since=yesterday"], "--since (TOKENMILL_SINCE)"),
        (["usage", "--since=2026-02-02", "--until=2026-02-01"], "--since is after --until"),
    ],
)
def test_a_fault_is_one_line(admin, words, cause):
    assert cause in admin.failure(*words)


def test_the_program_reads_variables_and_loads_no_server(running):
    variables = environment(
        TOKENMILL_URL=running.api.url,
        TOKENMILL_API_KEY="root",
        TOKENMILL_FORMAT="json",
        PYTHONPROFILEIMPORTTIME="1",
    )
    words = [*TOKENMILL, "jobs", "list", "--tenant=nobody"]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=True)
    loaded = {row[-1] for row in rows(done.stderr)}
    assert done.stdout == "[]\n" and "httpx" in loaded
    assert not loaded & {"redis", "fastapi", "aiohttp", "tokenizers", "numpy"}


def test_a_worker_is_drained_by_the_id_that_a_narrow_terminal_shows(running, admin):
    worker = running.workers[0]
    wait_for(worker.is_ready)
    running.http.headers["authorization"] = "Bearer root"
    worker_id = wait_for(running.live_workers)[worker.pid]["id"]
    narrow = commands_with(running, "root", **NARROW_TERMINAL)
    assert worker_id in narrow.text("status").split()
    assert admin.json("workers", "drain", worker_id)["status"] == "draining"
    wait_for_equal(lambda: worker.is_alive, False, "the worker to leave")
    running.start_worker(wait=False)
