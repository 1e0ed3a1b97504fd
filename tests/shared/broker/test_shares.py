"""Within a lane, tenants share tokens."""

from collections import Counter, deque

import pytest

from tests.shared.broker.conftest import COMPLETED, POOL, ids
from tokenmill.broker.consumer import Write
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Terms
from tokenmill.jobs import Job, new_job_id
from tokenmill.params import SamplingParams


async def fill(broker, tenant, count, prompt=10, max_tokens=10):
    params = SamplingParams(max_tokens=max_tokens, seed=0)
    made = {"prompts": [[1] * prompt], "params": params, "fingerprint": "f", "tenant": tenant}
    await broker.producer.submit_many(
        [(Job(id=new_job_id(POOL), **made), Terms()) for _ in range(count)]
    )


async def serve(broker, count, outputs):
    """The tokens of each tenant, after `count` jobs on a worker that runs two at a time."""
    worker, served = broker.worker(), Counter()
    running = deque(await worker.claim(2))
    for _ in range(count):
        job, _ = (claim := running.popleft()).read()
        made = outputs[job.tenant]
        served[job.tenant] += len(job.prompts[0]) + made
        write = Write(claim.job_id, claim.lease, 0, ['["f",0,"stop"]'], made, 1, COMPLETED)
        running += await worker.claim(writes=[write])
    return served


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "made"),
    [(190, 10, 10), (10, 190, 190), (10, 900, 190), (10, 900, 10)],
    ids=["long prompts", "long replies", "replies short of their limit", "only a high limit"],
)
async def test_two_tenants_get_the_same_tokens_whatever_their_requests(
    broker, prompt, max_tokens, made
):
    await fill(broker, "large", 150, prompt, max_tokens)
    await fill(broker, "small", 150)
    served = await serve(broker, 150, {"large": made, "small": 10})
    assert 0.8 < served["large"] / served["small"] < 1.2


async def test_a_tenant_earns_nothing_by_being_away(broker):
    await fill(broker, "early", 60)
    await serve(broker, 30, {"early": 10})
    await fill(broker, "late", 30)
    assert await serve(broker, 10, {"early": 10, "late": 10}) == {"early": 100, "late": 100}


async def test_nothing_is_counted_once_no_job_waits(broker, server):
    await fill(broker, "a", 4)
    assert await broker.worker().claim(2) and server.client.keys("*:served:*")
    await serve(broker, 2, {"a": 10})
    assert not server.client.keys("*:served:*")


async def test_a_tenant_that_release_1_has_put_in_line_gets_its_turn(broker, server):
    await fill(broker, "new", 20)
    theirs = await broker.submit(tenant="old")
    server.client.zadd(pool_key(POOL, Kind.TURNS, "f", "interactive"), {"old": 1.8e15})
    assert theirs in ids(await broker.worker().claim(2))
