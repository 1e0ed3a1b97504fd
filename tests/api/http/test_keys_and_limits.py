"""Keys, and the limits of each tenant."""

import pytest

from harness import MODEL
from tokenmill.broker.roster import Roster
from tokenmill.errors import StartupError
from tokenmill_api.http.auth import Keys
from tokenmill_api.jobs.quotas import Quotas

KEYS = ["red:k1", "red:k:2", "blue:k3"]


def submit(api, key, model=MODEL, **body):
    job = {"url": "/v1/completions", "body": {"model": model, "prompt": [1] * 10, **body}}
    return api.http.post("/v1/jobs", json=job, headers={"authorization": f"Bearer {key}"})


@pytest.mark.parametrize(
    ("header", "tenant"),
    [
        (b"Bearer k1", "red"),
        (b"bearer  k:2", "red"),
        (b"Bearer k3", "blue"),
        *((wrong, None) for wrong in (b"", b"Bearer", b"Bearer k", b"Basic k1", b"Bearer \xff")),
    ],
)
def test_a_key_names_its_tenant(header, tenant):
    assert Keys(KEYS).tenant_for(header) == tenant


@pytest.mark.parametrize("entries", [["hush"], ["a b:hush"], ["a:"], ["a:hush", "b:hush"]])
def test_a_bad_entry_is_refused_without_showing_it(entries):
    with pytest.raises(StartupError, match="TOKENMILL_API_KEYS") as refusal:
        Keys(entries)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("entry", ["0", "many", "red:", "green:5"])
def test_a_bad_limit_is_refused(entry):
    with pytest.raises(StartupError, match="--tenant-max-queued-jobs"):
        Quotas([entry], [], {"red"})


def test_until_the_roster_is_read_only_the_given_keys_get_in():
    keys = Keys([], ["root"], awaits_roster=True)
    assert (keys.tenant_for(b""), keys.tenant_for(b"Bearer root")) == (None, "default")
    keys.follow(Roster())
    assert keys.caller_in({}) == ("default", False)


@pytest.mark.parametrize(("key", "cause"), [("k1", "a tenant's"), ("a b", "ASCII"), ("", "ASCII")])
def test_a_bad_admin_key_is_refused(key, cause):
    with pytest.raises(StartupError, match=f"admin key 2 is .*{cause}"):
        Keys(KEYS, ["root", key])


def test_listening_beyond_loopback_needs_keys_or_a_flag(fleet):
    refused = fleet.start_api(host="0.0.0.0", wait=False)
    assert refused.wait() == 1 and "--allow-anonymous" in refused.log


def test_the_limit_on_jobs_holds_across_front_ends_and_models(fleet, card):
    settings = {"model": [fleet.model, f"second={card.folder}"], "api_keys": KEYS}
    one, two = (fleet.start_api(**settings, tenant_max_queued_jobs=["3", "red:2"]) for _ in "12")
    first = submit(one, "k1")
    assert first.is_success and submit(two, "k:2", "second").is_success
    for api, model in ((two, MODEL), (one, "second")):
        refusal = submit(api, "k1", model)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "too_many_jobs")
        assert int(refusal.headers["retry-after"]) > 0
    assert [submit(one, "k3").status_code for _ in range(4)] == [202, 202, 202, 429]

    two.http.post(f"/v1/jobs/{first.json()['id']}/cancel", headers={"authorization": "Bearer k1"})
    assert submit(one, "k1", "second").is_success


def test_the_limit_on_tokens_counts_prompts_and_output(fleet):
    one, two = (fleet.start_api(api_keys=KEYS, tenant_tokens_per_minute=["100"]) for _ in "12")
    fleet.start_worker()
    one.http.headers["authorization"] = "Bearer k1"
    job_id = submit(one, "k1", max_tokens=75).json()["id"]
    assert one.http.get(f"/v1/jobs/{job_id}?wait=60").json()["status"] == "completed"

    assert submit(two, "k1", max_tokens=0, echo=True).is_success  # 95 tokens so far
    refusal = submit(two, "k1")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "too_many_tokens")
    assert 1 <= int(refusal.headers["retry-after"]) <= 60
    assert submit(two, "k3").is_success
    assert submit(two, "k3", prompt=[1] * 101).status_code == 400

    # Ages the minute's tokens, in place of waiting for it to pass.
    store, spent = fleet.store.client, f"tokenmill:{{{fleet.pool}}}:spent:red"
    aged = {int(second) - 60: tokens for second, tokens in store.hgetall(spent).items()}
    store.delete(spent)
    store.hset(spent, mapping=aged)
    assert submit(two, "k1").is_success


def test_one_tenants_backlog_does_not_hold_up_anothers_first_request(fleet):
    api = fleet.start_api(api_keys=KEYS)
    backlog = [submit(api, "k1", max_tokens=5).json()["id"] for _ in range(30)]
    first = submit(api, "k3", max_tokens=5).json()["id"]
    fleet.start_worker(max_batch=1)

    def start_of(job_id, key):
        headers = {"authorization": f"Bearer {key}"}
        return api.http.get(f"/v1/jobs/{job_id}?wait=60", headers=headers).json()["started_at"]

    assert start_of(first, "k3") < start_of(backlog[2], "k1")
