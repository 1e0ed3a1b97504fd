"""Keys, usage, jobs, models and workers, changed and read while the fleet runs."""

import json
import shutil

import pytest

from harness import MODEL
from harness.fleet import read_events
from harness.waiting import wait_for, wait_for_equal
from tests.api.admin.conftest import ADMIN_KEY, client_of
from tests.api.batches.rig import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    answers,
    endless_row,
    read_file,
    row,
    run_batch,
)
from tokenmill_ops.batch.client import Client

SECRET = "mulberry"
HELLO = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
ENDLESS = endless_row("a")["body"]
FIGURES = "requests", "prompt_tokens", "cached_tokens", "output_tokens"


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def submit(http, body, url=COMPLETIONS, **fields):
    reply = http.post("/v1/jobs", json={"url": url, "body": body, **fields})
    return reply.raise_for_status().json()["id"]


def wait_for_tokens(http, job_id):
    wait_for(lambda: http.get(f"/v1/jobs/{job_id}").json()["progress"]["generated_tokens"])


def listed(http, path, **params):
    return http.get(path, params=params).raise_for_status().json()["data"]


def lines_of(api):
    return [json.loads(line) for line in api.log.split("\n")[:-1] if line.startswith("{")]


def test_a_key_is_added_and_revoked_on_every_front_end_and_stored_as_a_hash(office):
    made, second = office.add_key("acme"), office.add_key("acme")
    assert made["tenant"] == "acme" and made["key"] != second["key"]
    here, there = (client_of(api, made["key"]) for api in office.apis)
    whose = {"object": "key", "tenant": "acme", "admin": False, "required": True}
    assert here.get("/v1/key").json() == whose
    wait_for_equal(lambda: there.get("/v1/key").json(), whose, "the key at the other front end")

    keys = office.admin.get("/v1/admin/keys")
    assert [key["id"] for key in keys.json()["data"]][-2:] == [made["id"], second["id"]]
    files = (path for path in office.fleet.folder.rglob("*") if path.is_file())
    kept = b"".join(path.read_bytes() for path in files)  # the store's files, and every log
    assert made["id"].encode() in kept and made["key"].encode() not in kept + keys.content

    with there.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as stream:
        events = read_events(stream)
        next(events)
        assert office.admin.delete(f"/v1/admin/keys/{made['id']}").json()["deleted"]
        assert code_of(here.get("/v1/key")) == (401, "invalid_api_key")
        wait_for_equal(lambda: there.get("/v1/key").status_code, 401, "the revocation")
        assert all("choices" in next(events)[1] for _ in range(20))
    for key in (second["key"], "old-key"):
        assert client_of(office.apis[1], key).get("/v1/key").is_success
    for name in (made["id"], second["key"]):
        refusal = office.admin.delete(f"/v1/admin/keys/{name}")
        assert code_of(refusal) == (404, "key_not_found") and name not in refusal.text


@pytest.mark.parametrize("tenant", ["", "a b", "a:b", "{a}", "a\n", "é", "-a", "a" * 65, 7, None])
def test_a_tenants_name_is_checked(office, tenant):
    refusal = office.admin.post("/v1/admin/keys", json={"tenant": tenant})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tenant")


def test_the_first_key_closes_a_server_and_nothing_opens_it_again(fleet):
    api = fleet.start_api(admin_keys=[ADMIN_KEY], tenant_max_queued_jobs=["1"])
    admin = client_of(api, ADMIN_KEY)
    assert not api.http.get("/v1/key").json()["required"]
    refusal = api.http.post("/v1/admin/keys", json={"tenant": "acme"})
    assert code_of(refusal) == (403, "admin_key_required")

    made = admin.post("/v1/admin/keys", json={"tenant": "acme"}).json()
    assert api.http.get("/v1/models").status_code == 401
    acme, job = client_of(api, made["key"]), {"url": COMPLETIONS, "body": ENDLESS}
    assert [acme.post("/v1/jobs", json=job).status_code for _ in range(2)] == [202, 429]
    admin.delete(f"/v1/admin/keys/{made['id']}").raise_for_status()
    assert api.http.get("/v1/models").status_code == acme.get("/v1/models").status_code == 401

    restarted = fleet.start_api(tenant_max_queued_jobs=["acme:5"])
    assert restarted.http.get("/v1/models").status_code == 401
    fleet.store.client.flushall()
    assert listed(admin, "/v1/admin/keys") == []
    assert api.http.get("/v1/models").status_code == 401


def test_an_admin_key_lets_a_closed_server_listen_and_serves_key_file_does_not(fleet, tmp_path):
    (path := tmp_path / "admin.key").write_text(f"{ADMIN_KEY}\r\n")
    refused = fleet.start_api(host="0.0.0.0", admin_key_file=path, wait=False)
    api = fleet.start_api(host="0.0.0.0", admin_key_file=path, admin_keys=["another"])
    assert api.http.get("/v1/models").status_code == 401
    assert client_of(api, ADMIN_KEY).get("/v1/key").json()["admin"]
    assert refused.wait() == 1 and "no keys are set" in refused.log


def test_usage_is_the_sum_over_replies_rows_and_cancelled_jobs(office):
    (http, client), (idle, _) = office.tenant("counted"), office.tenant("idle")
    body = {"model": MODEL, "prompt": ["the old mill by the river " * 12] * 2, "max_tokens": 5}
    usages = [client.completions.create(**body, n=2).usage.model_dump() for _ in range(2)]
    rows = [
        *(row(str(n), url=COMPLETIONS, **body) for n in range(20)),
        row("x", url=COMPLETIONS, model="absent"),
    ]
    batch = run_batch(client, rows, COMPLETIONS)
    assert (batch.request_counts.completed, batch.request_counts.failed) == (20, 1), batch
    usages += [
        line["response"]["body"]["usage"] for line in read_file(client, batch.output_file_id)
    ]
    assert code_of(http.post(CHAT, json={"messages": 1})) == (400, "invalid_value")

    job_id = submit(http, ENDLESS)
    wait_for_tokens(http, job_id)
    cut_short = http.post(f"/v1/jobs/{job_id}/cancel").json()["progress"]["generated_tokens"]
    http.delete(f"/v1/jobs/{job_id}").raise_for_status()

    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached[1] and cached[-1]
    own = listed(http, "/v1/usage")
    assert [sum(each[name] for each in own) for name in FIGURES] == [
        23,
        sum(usage["prompt_tokens"] for usage in usages) + 1,
        sum(cached),
        sum(usage["completion_tokens"] for usage in usages) + cut_short,
    ]
    assert {(each["tenant"], each["model"]) for each in own} == {("counted", MODEL)}
    assert listed(office.admin, "/v1/admin/usage", tenant="counted") == own
    assert own[0] in listed(office.admin, "/v1/admin/usage", since=own[0]["day"], model=MODEL)
    assert listed(idle, "/v1/usage", tenant="counted") == []
    for narrower in ({"until": "2020-01-01"}, {"since": "2999-01-01"}, {"model": "absent"}):
        assert listed(http, "/v1/usage", **narrower) == []
    assert http.get("/v1/usage?since=yesterday").json()["error"]["param"] == "since"


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CHAT, HELLO),
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 3}),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 3}),
        ("/v1/messages", HELLO),
    ],
)
def test_a_replys_id_names_its_job(office, url, body):
    http, _ = office.tenant("replies")
    reply = http.post(url, json=body)
    reply_id, job_id = reply.json()["id"], reply.headers["x-job-id"]
    job = http.get(f"/v1/jobs/{reply_id}").json()
    assert (job["id"], job["result"]) == (job_id, reply.json())
    assert http.get(f"/v1/jobs/{reply_id}/events").headers["x-job-id"] == job_id
    assert office.admin.get(f"/v1/admin/jobs/{reply_id}").json()["tenant"] == "replies"
    assert code_of(office.admin.get(f"/v1/jobs/{reply_id}")) == (404, "job_not_found")


def test_jobs_are_listed_by_status_and_tenant_and_keep_their_metadata(office):
    (http, _), (other, _), admin = office.tenant("north"), office.tenant("south"), office.admin
    labels = {"run": "7", "note": "雪 <b>\n"}
    done = submit(http, HELLO, CHAT, metadata=labels)
    inner = submit(other, HELLO | {"metadata": labels | {"deep": {"a": 1}}}, CHAT)
    one = office.fleet.card.tokenizer.token_id("1")
    failed = submit(http, {"prompt": "Hi", "allowed_token_ids": [one], "bad_words": ["11"]})
    running = submit(other, ENDLESS)
    for job_id in (done, inner, failed):
        admin.get(f"/v1/admin/jobs/{job_id}?wait=30")
    assert http.get(f"/v1/jobs/{done}").json()["metadata"] == labels
    assert other.get(f"/v1/jobs/{inner}").json()["metadata"] == labels

    def ids(http, path="/v1/admin/jobs", **params):
        return [job["id"] for job in listed(http, path, **params)]

    assert ids(http, "/v1/jobs", status="failed") == [failed]
    assert ids(http, "/v1/jobs", status="completed") == [done]
    assert ids(admin, limit=4) == [running, failed, inner, done]
    assert ids(admin, limit=2, status="completed") == [inner, done]
    assert ids(admin, tenant="south") == [running, inner]
    assert admin.post(f"/v1/admin/jobs/{running}/cancel").json()["status"] == "cancelled"
    assert ids(admin, tenant="south", status="cancelled") == [running]

    assert http.get("/v1/jobs?status=broken").json()["error"]["param"] == "status"
    too_long = {"url": CHAT, "body": HELLO, "metadata": {"a": "b" * 513}}
    assert http.post("/v1/jobs", json=too_long).json()["error"]["param"] == "metadata"


def test_deleting_a_job_ends_it_and_leaves_nothing_of_its_prompt(office):
    (http, client), store = office.tenant("forgetful"), office.fleet.store.client
    first = client.responses.create(model=MODEL, input=SECRET, max_output_tokens=2)
    second = client.responses.create(
        model=MODEL, input="And?", previous_response_id=first.id, max_output_tokens=2
    )
    running = submit(http, ENDLESS)
    wait_for_tokens(http, running)
    assert office.admin.delete(f"/v1/admin/jobs/{running}").json()["deleted"]
    assert f"an admin has deleted {running}" in office.apis[0].log
    for reply_id in (first.id, second.id):
        assert http.delete(f"/v1/jobs/{reply_id}").json()["deleted"]
    for each in (first.id, second.id, running):
        assert code_of(http.delete(f"/v1/jobs/{each}")) == (404, "job_not_found")
        assert store.keys(f"*{each.partition('_')[2]}*") == []
    assert listed(http, "/v1/jobs") == []


def test_every_refusal_and_every_ending_gets_a_line_without_the_prompt(office):
    (http, client), api = office.tenant("logged"), office.apis[0]
    refusals = [
        http.post(CHAT, json=HELLO | {"model": SECRET}),
        http.post(CHAT, json=HELLO | {"temperature": SECRET}),
        http.get("/v1/admin/keys"),
        http.get(f"/v1/{SECRET}"),
        client_of(api, SECRET).post(CHAT, json=HELLO),
    ]
    by_request = {line.get("request_id"): line for line in lines_of(api)}
    lines = [by_request[each.headers["x-request-id"]] for each in refusals]
    assert [(line["status"], line["error"], line["tenant"]) for line in lines] == [
        (404, "model_not_found", "logged"),
        (400, "invalid_value", "logged"),
        (403, "admin_key_required", "logged"),
        (404, "invalid_request_error", "logged"),
        (401, "invalid_api_key", None),
    ]
    assert [line["route"] for line in lines] == [CHAT, CHAT, "/v1/admin/keys", "other", CHAT]
    batch = run_batch(client, [row("a", temperature=SECRET)])
    assert f"row 1 of {batch.id} refused with 400 (invalid_value)" in office.chores.log

    late = submit(http, ENDLESS | {"prompt": SECRET}, deadline_seconds=0.001)
    [line] = wait_for(
        lambda: [it for api in office.apis for it in lines_of(api) if it.get("job_id") == late]
    )
    assert (line["status"], line["tenant"]) == ("expired", "logged")
    assert SECRET not in "".join(each.log for each in (*office.apis, office.chores))


def test_a_model_is_added_and_removed_for_front_ends_and_chores(office, tmp_path):
    fleet, admin, (http, client) = office.fleet, office.admin, office.tenant("modeller")
    there = client_of(office.apis[1], "old-key")
    flag, asked = f"team/second={fleet.card.folder}", HELLO | {"model": "team/second"}
    for _ in range(2):
        added = admin.post("/v1/admin/models", json={"model": flag}).json()
        assert (added["id"], added["status"], added["origin"]) == (
            "team/second",
            "serving",
            "admin",
        )
    worker = fleet.start_worker(model=flag, wait=False, step_seconds=0.002)
    batch = run_batch(client, [row("a", model="team/second"), row("b")])
    assert answers(client, batch) == [("a", "a"), ("b", "b")]
    wait_for(lambda: len(listed(there, "/v1/models")) == 2, "the model at the other front end")
    assert there.post(CHAT, json=asked).json()["model"] == "team/second"
    assert there.post(CHAT, json=HELLO).json()["model"] == MODEL
    assert [model.get("is_default") for model in listed(there, "/v1/models")] == [True, None]
    with Client(office.apis[1].url, "old-key") as for_tables:
        assert for_tables.default_model() == MODEL

    shutil.copytree(fleet.card.folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safe*"))
    for name in (MODEL, "team/second"):
        taken = admin.post("/v1/admin/models", json={"model": f"{name}={tmp_path / 'm'}"})
        assert code_of(taken) == (409, "model_exists")

    worker.freeze()
    accepted = submit(http, asked, CHAT)
    assert admin.delete("/v1/admin/models/team/second").json()["deleted"]
    assert code_of(http.post(CHAT, json=asked)) == (404, "model_not_found")
    wait_for(lambda: len(listed(there, "/v1/models")) == 1, "the removal at the other front end")
    models = [(it["status"], it["unfinished_jobs"]) for it in listed(admin, "/v1/admin/models")]
    assert models[1:] == [("removed", 1)]
    too_early = admin.post("/v1/admin/models", json={"model": f"team/second={tmp_path / 'm'}"})
    assert code_of(too_early) == (409, "model_exists") and "1 jobs left" in too_early.text
    worker.thaw()
    assert http.get(f"/v1/jobs/{accepted}?wait=30").json()["status"] == "completed"
    later = client_of(fleet.start_api(admin_keys=[ADMIN_KEY]), ADMIN_KEY)
    assert later.get(f"/v1/admin/jobs/{accepted}").json()["result"]["model"] == "team/second"
    [line] = read_file(client, run_batch(client, [row("a", model="team/second")]).error_file_id)
    assert line["error"]["code"] == "model_not_found"
    assert {each["model"] for each in listed(http, "/v1/usage")} == {MODEL, "team/second"}

    admin.post("/v1/admin/models", json={"model": f"team/second={tmp_path / 'm'}"})
    assert http.post(CHAT, json=asked).json()["model"] == "team/second"
    admin.delete("/v1/admin/models/team/second").raise_for_status()
    for process in (worker, fleet.api):
        process.kill()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("a={}", "no config.json"), ("a=", "NAME="), ("={}", "NAME="), ("a\n={}", "NAME=")],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_cause(office, tmp_path, flag, cause):
    before = listed(office.admin, "/v1/models")
    refusal = office.admin.post("/v1/admin/models", json={"model": flag.format(tmp_path)})
    assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
    assert listed(office.admin, "/v1/models") == before
    assert code_of(office.admin.delete("/v1/admin/models/a")) == (404, "model_not_found")


def test_a_drained_worker_hands_its_stream_on_and_exits(office):
    fleet, admin, (http, _) = office.fleet, office.admin, office.tenant("drained")
    body = ENDLESS | {"max_tokens": 1000, "seed": 1}
    old, job_id = fleet.workers[0], submit(http, body)
    wait_for_tokens(http, job_id)
    worker_id = http.get(f"/v1/jobs/{job_id}").json()["worker"]
    assert admin.post(f"/v1/admin/workers/{worker_id}/drain").status_code == 202
    assert old.wait() == 0
    assert code_of(admin.post(f"/v1/admin/workers/{worker_id}/drain")) == (404, "worker_not_found")

    fleet.start_worker(wait=False)
    job = http.get(f"/v1/jobs/{job_id}?wait=50").json()
    assert job["attempts"] == 1
    assert job["result"]["choices"] == http.post(COMPLETIONS, json=body).json()["choices"]
