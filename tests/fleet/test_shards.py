"""One model over three shards of a real cluster looks like one queue."""

import asyncio
import base64
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import MODEL
from harness.cluster import Cluster
from harness.fleet import Fleet, read_events
from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_equal
from tests.api.batches.rig import Receiver, answers, row, run_batch, start_chores
from tokenmill.broker.keys import Kind, pool_key, pool_prefix
from tokenmill.broker.producer import Producer, Terms
from tokenmill.broker.store import Store
from tokenmill.jobs import Job, new_job_id, pool_of
from tokenmill.params import SamplingParams

SHORT = {"prompt": "On", "max_tokens": 4, "seed": 1}
ENDLESS = {"prompt": "On", "max_tokens": 8000, "ignore_eos": True}
SECRET = "whsec_" + base64.b64encode(b"a secret for the tests").decode()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.wait_until_up()
        yield cluster


@pytest.fixture
def sharded(tmp_path, card, cluster):
    for node in cluster.primaries:
        node.client.flushall()
    with Fleet(tmp_path, card, redis_url=cluster.url) as fleet:
        yield fleet


def queues(fleet):
    return fleet.http.get("/v1/fleet").json()["queues"]


@contextmanager
def posting(fleet, count, body=SHORT):
    """The replies to submissions that race through every front end."""

    def post(number):
        http = fleet.apis[number % len(fleet.apis)].http
        return http.post("/v1/jobs", json={"url": "/v1/completions", "body": body})

    with ThreadPoolExecutor(count) as threads:
        yield list(threads.map(post, range(count)))


def test_jobs_spread_over_the_stores_and_one_worker_serves_them_all(sharded, cluster):
    sharded.start_api(shards=3)
    job_ids = [sharded.submit(SHORT) for _ in range(12)]
    owners = Counter(cluster.first_owner(pool_prefix(pool_of(each))) for each in job_ids)
    assert list(owners.values()) == [4, 4, 4] and sharded.pool in map(pool_of, job_ids)

    streams = [each["stream"] for each in queues(sharded)]
    assert sum(cluster.first_owner(key).client.xlen(key) for key in streams) == 12
    gauge = f'tokenmill_queue_unfinished_jobs{{lane="background",model_name="{MODEL}"}} 12.0'
    assert gauge in sharded.http.get("/metrics").text
    assert sharded.http.get("/v1/fleet").json()["models"][0]["wanted_workers"] == 1

    sharded.start_api()  # which was not told of the shards
    sharded.start_worker(max_batch=2)
    assert len({sharded.finish(each)["result"]["choices"][0]["text"] for each in job_ids}) == 1
    assert len(sharded.live_workers()) == 1
    first = sharded.http.get("/v1/jobs", params={"limit": 5}).json()
    rest = sharded.http.get("/v1/jobs", params={"after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + rest["data"]] == job_ids[::-1]
    for job_id in job_ids[:3]:
        with sharded.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
            assert list(read_events(response))[-1][1] == "[DONE]"

    keyed = {"json": SHORT | {"model": MODEL}, "headers": {"Idempotency-Key": "once"}}
    replies = [api.http.post("/v1/completions", **keyed) for api in sharded.apis * 3]
    assert len({reply.raise_for_status().headers["x-job-id"] for reply in replies}) == 1


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"tenant_max_queued_jobs": ["7"]}, "too_many_jobs"),
        ({"tenant_tokens_per_minute": ["7"]}, "too_many_tokens"),
    ],
)
def test_a_tenants_limit_holds_for_requests_that_race_to_different_shards(sharded, limit, code):
    for _ in range(2):
        sharded.start_api(shards=3, **limit)
    with posting(sharded, 24, SHORT | {"prompt": [5]}) as replies:
        assert Counter(reply.status_code for reply in replies) == {202: 7, 429: 17}
        assert {it.json()["error"]["code"] for it in replies if it.is_error} == {code}


def test_a_lanes_limit_is_for_all_shards_together(sharded):
    sharded.start_api(shards=3, max_queued_jobs=4)
    asked = {"url": "/v1/completions", "body": SHORT}
    statuses = [sharded.http.post("/v1/jobs", json=asked).status_code for _ in range(7)]
    assert statuses == [202] * 4 + [429] * 3


def test_no_job_waits_beside_an_idle_worker_and_lanes_keep_their_order(sharded):
    sharded.start_api(shards=3)
    for _ in range(2):
        sharded.join_worker(max_batch=2, step_seconds=0.02)
    job_ids = [sharded.submit(ENDLESS) for _ in range(7)]

    def running():
        return [each for each in job_ids if sharded.job(each)["status"] == "in_progress"]

    wait_for_equal(lambda: len(running()), 4, "both workers to be full")
    for _ in range(3):  # one in each shard, each of which displaces a background job
        assert sharded.client().completions.create(model=MODEL, **SHORT).choices[0].text
    for _ in range(3):
        wait_for_equal(lambda: len(running()), 4, "a waiting job to take the place")
        sharded.http.post(f"/v1/jobs/{running()[0]}/cancel").raise_for_status()
    wait_for_equal(lambda: sum(each["waiting"] for each in queues(sharded)), 0, "the last job")


@pytest.mark.slow
def test_the_number_is_raised_under_a_stream_and_batches_and_webhooks_follow(
    sharded, cluster, tmp_path
):
    with RedisServer(tmp_path / "rq") as rq, Receiver() as receiver:
        hooks = {"webhooks": [f"default:{SECRET}:{receiver.url}"]}
        sharded.start_worker(step_seconds=0.005, wait=False)
        start_chores(sharded, chores_redis_url=rq.url, wait=False, **hooks)
        old = sharded.start_api(**hooks)
        create = old.client().completions.create
        stream = iter(create(model=MODEL, prompt="On", max_tokens=8000, stream=True))
        next(stream)
        sharded.start_api(shards=3, **hooks)
        job_ids = [sharded.submit(SHORT) for _ in range(3)]
        assert len(set(map(pool_of, job_ids))) == 3
        for job_id in job_ids:
            job = old.http.get(f"/v1/jobs/{job_id}", params={"wait": 30}).json()
            assert job["status"] == "completed"
        assert next(stream).choices
        wait_for(lambda: len(receiver.calls) >= 3, "a webhook from each shard")

        names = [f"row {number}" for number in range(9)]
        before = [node.client.info("commandstats")["cmdstat_xclaim"] for node in cluster.primaries]
        batch = run_batch(sharded.client(), map(row, names))
        assert answers(sharded.client(), batch) == [(name, name) for name in names]
        after = [node.client.info("commandstats")["cmdstat_xclaim"] for node in cluster.primaries]
        assert [now["calls"] - then["calls"] for now, then in zip(after, before, strict=True)] == [
            3
        ] * 3


def test_a_store_that_comes_back_empty_gets_its_list_of_shards_again(fleet):
    fleet.start_api(shards=3)
    streams = [each["stream"] for each in queues(fleet)]
    fleet.store.restart(empty=True)
    wait_for(lambda: fleet.store.client.keys("*:shards"), "the list")
    assert [each["stream"] for each in queues(fleet)] == streams and len(streams) == 9


def test_a_backlog_in_one_shard_starves_no_lower_lane_in_another(fleet):
    fleet.start_api(shards=2)
    background = [fleet.submit(SHORT) for _ in range(2)]
    lone = next(each for each in background if pool_of(each) != fleet.pool)

    async def fill_first_shard():
        async with Store(fleet.redis_url) as store:
            made = {"prompts": [[5]], "params": SamplingParams(max_tokens=4, seed=0)}
            ids = [new_job_id(fleet.pool) for _ in range(60)]
            jobs = [Job(id=each, fingerprint=fleet.card.fingerprint, **made) for each in ids]
            await Producer(store, fleet.pool).submit_many([(job, Terms()) for job in jobs])
            return ids

    *_, last = asyncio.run(fill_first_shard())
    fleet.start_worker(max_batch=1, step_seconds=0.005)
    fleet.wait_for_status(lone, "completed")
    wait_for_equal(lambda: sum(each["unfinished"] for each in queues(fleet)), 0, "the backlog")
    started_ms = fleet.store.client.hget(pool_key(fleet.pool, Kind.JOB, last), "started_ms")
    assert fleet.job(lone)["ended_at"] < int(started_ms) / 1000


@pytest.mark.slow
def test_the_other_shards_go_on_while_one_is_down(tmp_path, card):
    with Cluster(tmp_path) as cluster, Fleet(tmp_path, card, redis_url=cluster.url) as fleet:
        cluster.wait_until_up()
        fleet.start_api(shards=3, tenant_max_queued_jobs=["9"])
        first = fleet.join_worker(step_seconds=0.02, lease_seconds=1)
        job_ids = [fleet.submit(ENDLESS | {"max_tokens": 1000}) for _ in range(3)]
        for job_id in job_ids:
            fleet.wait_for_tokens(job_id)
        fleet.join_worker()
        down = next(each for each in job_ids if pool_of(each) != fleet.pool)
        (node := cluster.first_owner(pool_prefix(pool_of(down)))).kill()
        first.kill()

        def is_completed(job_id):
            return fleet.http.get(f"/v1/jobs/{job_id}").json().get("status") == "completed"

        wait_for(lambda: all(map(is_completed, set(job_ids) - {down})), "the failovers")
        new = [fleet.submit(SHORT) for _ in range(4)]
        wait_for(lambda: all(map(is_completed, new)), "new jobs")
        node.start()
        wait_for(lambda: is_completed(down), "the job of the shard that was down")
