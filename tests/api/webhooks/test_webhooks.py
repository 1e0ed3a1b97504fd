import base64
import json
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import NAN, script_text
from harness.waiting import wait_for
from tests.api.batches.rig import (
    COMPLETIONS,
    Receiver,
    endless_row,
    row,
    run_batch,
    start_batch,
    start_chores,
)
from tokenmill.errors import StartupError
from tokenmill_api.webhooks.destinations import parse_destinations

SECRET = "whsec_" + base64.b64encode(b"a secret for the tests").decode()
TENANTS = ("early", "good", "flaky", "stalled", "unhooked")
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def rig(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("webhooks"), card) as fleet, ExitStack() as stack:
        elsewhere = stack.enter_context(Receiver())
        receivers = {
            "early": Receiver(),
            "good": Receiver(),
            "flaky": Receiver([307, 500], location=elsewhere.url),
            "stalled": Receiver(stalls=True),
        }
        urls = {name: stack.enter_context(each).url for name, each in receivers.items()}
        webhooks = [f"{name}:{SECRET}:{url}?token=hush" for name, url in urls.items()]
        fleet.start_worker(wait=False, step_seconds=0.001)
        fleet.start_api(api_keys=[f"{name}:{name}" for name in TENANTS], webhooks=webhooks)
        early_id = finish(fleet, "early", SHORT)
        fleet.store.restart()
        chores = start_chores(fleet, webhooks=webhooks)
        yield SimpleNamespace(
            fleet=fleet, chores=chores, elsewhere=elsewhere, early_id=early_id, **receivers
        )


def submit(fleet, tenant, body, **fields):
    asked = {"url": COMPLETIONS, "body": body, **fields}
    headers = {"authorization": f"Bearer {tenant}"}
    return fleet.http.post("/v1/jobs", json=asked, headers=headers).json()["id"]


def finish(fleet, tenant, body):
    job_id = submit(fleet, tenant, body)
    fleet.client(api_key=tenant).get(f"/jobs/{job_id}?wait=80", cast_to=object)
    return job_id


def test_an_event_from_before_any_chores_process_outlives_a_killed_store(rig):
    assert wait_for(rig.early.events) == [("job.completed", rig.early_id)]


def test_each_ending_gives_one_event_that_the_sdk_accepts(rig):
    fleet, client = rig.fleet, rig.fleet.client(api_key="good")
    endless = endless_row("a")["body"]

    def respond(text, **options):
        options = {"background": True, "temperature": 0} | options
        return client.responses.create(model=MODEL, input=text, **options).id

    respond(script_text("in the foreground"), background=False)
    client.completions.create(model=MODEL, **SHORT)
    wanted = {
        "job.completed": submit(fleet, "good", SHORT),
        "job.failed": submit(fleet, "good", {"prompt": NAN}),
        "job.expired": submit(fleet, "good", endless, deadline_seconds=0.05),
        "job.cancelled": submit(fleet, "good", endless),
        "response.completed": respond(script_text("done")),
        "response.incomplete": respond("go", max_output_tokens=2),
        "response.failed": respond(NAN),
        "response.cancelled": respond("go", extra_body={"ignore_eos": True}),
        "batch.completed": start_batch(client, [row("a"), row("b")]).id,
        "batch.failed": start_batch(client, b"null").id,
        "batch.expired": start_batch(
            client, [endless_row("a")], COMPLETIONS, completion_window="1s"
        ).id,
        "batch.cancelled": start_batch(client, [endless_row("a")], COMPLETIONS).id,
    }
    client.post(f"/jobs/{wanted['job.cancelled']}/cancel", cast_to=object)
    client.responses.cancel(wanted["response.cancelled"])
    client.batches.cancel(wanted["batch.cancelled"])

    wait_for(lambda: len(rig.good.calls) >= len(wanted))
    wait_for(lambda: not fleet.store.client.keys("*outbox:good"))
    events = [client.webhooks.unwrap(body, head, secret=SECRET) for head, body in rig.good.calls]
    assert sorted((event.type, event.data.id) for event in events) == sorted(wanted.items())
    assert len({event.id for event in events}) == len(wanted)
    head, body = rig.good.calls[0]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        client.webhooks.unwrap(body, head, secret="another")


def test_a_failed_delivery_is_signed_anew_and_waits_for_no_stalled_tenant(rig):
    for _ in range(40):
        submit(rig.fleet, "stalled", SHORT)
    wait_for(lambda: rig.stalled.calls)
    batch = run_batch(rig.fleet.client(api_key="flaky"), [row("a")])
    wait_for(lambda: len(rig.flaky.calls) == 3 and not rig.fleet.store.client.keys("*outbox:flaky"))

    assert rig.flaky.events() == [("batch.completed", batch.id)] * 3
    assert rig.elsewhere.calls == []
    heads = [head for head, _ in rig.flaky.calls]
    assert {head["webhook-id"] for head in heads} == {json.loads(rig.flaky.calls[0][1])["id"]}
    assert heads[0]["webhook-timestamp"] < heads[-1]["webhook-timestamp"]
    for head, body in rig.flaky.calls:
        rig.fleet.client().webhooks.verify_signature(body, head, secret=SECRET)

    assert "the webhook of flaky failed" in rig.chores.log
    stored = [path.read_bytes() for path in rig.fleet.store.folder.rglob("*") if path.is_file()]
    for text in (*stored, rig.chores.log.encode(), rig.fleet.api.log.encode()):
        assert SECRET[6:].encode() not in text and b"hush" not in text


def test_nothing_is_kept_for_a_tenant_with_no_webhook(rig):
    finish(rig.fleet, "unhooked", SHORT)
    assert rig.fleet.store.client.keys("*outbox:unhooked") == []


def test_both_secrets_sign_during_a_rotation():
    entries = [f"acme:{secret}:https://example.com/a" for secret in (SECRET, "plain")]
    headers = parse_destinations(entries)["acme"].headers("evt_1", 0, b"{}")
    for secret in (SECRET, "plain"):
        webhooks = openai.OpenAI(api_key="none").webhooks
        webhooks.verify_signature(b"{}", headers, secret=secret, tolerance=2**40)


@pytest.mark.parametrize(
    "entry",
    [
        "https://example.com/hush",
        "acme:https://example.com/hush",
        "acme:hush:ftp://example.com",
        "acme:hush:https:///nowhere",
        "acme:whsec_hush!:https://example.com",
        "acme:hush:https://example.com/second",
    ],
)
def test_a_bad_entry_is_named_by_its_number_alone(entry):
    with pytest.raises(StartupError, match="entry 2 of TOKENMILL_WEBHOOKS") as raised:
        parse_destinations(["acme:first:https://example.com", entry])
    assert "hush" not in str(raised.value)
