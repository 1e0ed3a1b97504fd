import asyncio

import pytest

from harness.redis_server import RedisServer
from tests.support.servers import SERVERS, installed
from tokenmill.broker.consumer import Consumer, Room, Write
from tokenmill.broker.feed import Feed
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.log import LogReader
from tokenmill.broker.matching import Abilities, features_offered
from tokenmill.broker.producer import Producer, Terms
from tokenmill.broker.store import Store
from tokenmill.broker.subscriber import Subscriber
from tokenmill.events import Token, encode_event
from tokenmill.jobs import Job, Lane, Status, new_job_id
from tokenmill.params import SamplingParams

POOL = "0123abcd"
COMPLETED = (Status.COMPLETED, "", "")


@pytest.fixture(params=SERVERS)
def server(request, tmp_path):
    with RedisServer(tmp_path, server=installed(request.param)) as server:
        yield server


@pytest.fixture
async def broker(server):
    async with Store(server.url) as store:
        broker = Broker(store)
        delivering = asyncio.create_task(broker.subscriber.run())
        yield broker
        delivering.cancel()
        await asyncio.gather(delivering, return_exceptions=True)


class Broker:
    def __init__(self, store):
        self.store = store
        self.producer = Producer(store, POOL)
        self.subscriber = Subscriber(store, POOL)

    async def submit(
        self, *, lane=Lane.INTERACTIVE, tenant="default", prompt=(1, 2), plugins=(), **terms
    ):
        job = new_job(lane=lane, tenant=tenant, prompt=prompt, plugins=plugins)
        assert await self.producer.submit(job, Terms(**terms))
        return job.id

    def worker(self, name="a", *, lease_seconds=60, weights="w", fingerprint="f", abilities=None):
        return HandWorker(
            Consumer(
                self.store,
                POOL,
                worker_id=name,
                fingerprint=fingerprint,
                weights=weights,
                lease_seconds=lease_seconds,
                capacity=Room(8, 1000),
                abilities=abilities,
            ),
            WorkerReport(id=name, fingerprint=fingerprint, weights=weights),
        )

    async def join(self, name, *, weights="w", fingerprint="f", plugins=(), context=1000, **more):
        """A worker that the fleet knows of, and that has claimed nothing."""
        features = features_offered(plugins)
        abilities = Abilities(
            **{"fingerprint": fingerprint, "max_model_len": context, "features": features} | more
        )
        worker = self.worker(name, weights=weights, fingerprint=fingerprint, abilities=abilities)
        await worker.claim(0, report=worker.report)
        return worker

    def follow(self, job_id):
        return Feed(self.store, self.subscriber, POOL, job_id)

    async def log(self, job_id):
        reader, events = LogReader(self.store, POOL, job_id), []
        while reader.has_more:
            events += await reader.read_page()
        return events

    async def status(self, job_id):
        return (await self.producer.state(job_id)).status


class HandWorker:
    """A consumer that a test drives one exchange at a time."""

    def __init__(self, consumer, report):
        self.consumer = consumer
        self.report = report

    async def claim(self, sequences=1, tokens=1000, writes=(), **options):
        room = [Room(sequences, tokens) for _ in Lane]
        return (await self.consumer.exchange(writes, room, **options)).claims

    async def drain(self, *writes):
        return await self.claim(8, writes=writes, report=self.report, reconcile=True, draining=True)

    async def begin(self):
        """Claims a job and logs its first token."""
        [claim] = await self.claim()
        await self.write(claim, 0, 1, context_tokens=4)
        return claim

    async def write(self, claim, start, stop, *, ending=None, text="t", **fields):
        """Logs tokens `start` to `stop`. Returns whether the job is still held."""
        events = [encode_event(event).decode() for event in tokens(start, stop, text)]
        write = Write(claim.job_id, claim.lease, start, events, stop, 0, ending, **fields)
        reply = await self.consumer.exchange([write], [Room(0, 0) for _ in Lane])
        return claim.job_id not in reply.gone


def ids(claims):
    return [claim.job_id for claim in claims]


def holding(claim, logged=0, **fields):
    """A write that adds nothing to the log."""
    return Write(claim.job_id, claim.lease, logged, [], logged, 0, **fields)


def new_job(*, prompt=(1, 2), seed=0, plugins=(), **fields):
    params = SamplingParams(max_tokens=10, seed=seed, processors={name: {} for name in plugins})
    return Job(
        id=new_job_id(POOL), prompts=[list(prompt)], params=params, fingerprint="f", **fields
    )


def tokens(start, stop, text="t"):
    return [Token(0, token_id, text) for token_id in range(start, stop)]
