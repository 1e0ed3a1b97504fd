"""Which workers are woken for a job, and which may claim it."""

import random
from functools import partial

import pytest

from tests.shared.broker.conftest import COMPLETED, POOL, holding, ids, new_job
from tokenmill.broker.consumer import Room
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Terms
from tokenmill.jobs import Job, Lane, Status
from tokenmill.params import PoolingParams, SamplingParams


@pytest.fixture
def wakes(server):
    """`listen` subscribes for workers, and `read` gives what each has been sent since."""

    class Wakes:
        subscription = server.client.pubsub()

        def listen(self, *workers):
            self.subscription.ssubscribe(*(each.consumer.wake_channel for each in workers))
            self.read()

        def read(self):
            self.subscription.ping()
            messages = iter(lambda: self.subscription.get_message(timeout=10), None)
            found = []
            while (message := next(messages))["type"] != "pong":
                if message["type"] == "smessage":
                    found.append((message["channel"].rpartition(":")[2], message["data"]))
            return found

    with Wakes.subscription:
        yield Wakes()


@pytest.mark.parametrize("name", ["dry", "a;not=b", "*", "雪 +%"])
async def test_a_job_goes_only_to_a_worker_with_all_its_plugins(broker, name):
    both, plain = await broker.submit(plugins=[name, "other"]), await broker.submit()
    assert ids(await (await broker.join("one", plugins=[name])).claim(8)) == [plain]
    assert ids(await (await broker.join("b", plugins=["other", name])).claim(8)) == [both]


async def test_a_job_of_a_newer_format_goes_only_to_a_worker_that_reads_it(broker):
    await broker.producer.submit(job := new_job(version=3), Terms())
    assert await (await broker.join("older")).claim() == []
    assert ids(await (await broker.join("newer", features=("format=3",))).claim()) == [job.id]


def test_every_field_of_a_job_is_known_to_the_workers_of_its_format():
    """A new field needs a new format for the jobs that set it, or older workers ignore it."""
    ignorable = {"is_seed_drawn"}  # the built-in engine uses the seed either way
    params = set(SamplingParams.__struct_fields__) - ignorable
    assert (len(Job.__struct_fields__), len(params)) == (12, 24)
    assert len(PoolingParams.__struct_fields__) == 3


async def test_a_worker_looks_past_a_long_job_which_keeps_its_place(broker):
    small, large = await broker.join("small"), await broker.join("large", context=8000)
    long, short = await broker.submit(prompt=[1] * 1000), await broker.submit()
    assert ids(await small.claim(8)) == [short]
    later = await broker.submit()
    assert ids(await large.claim(8, tokens=8000)) == [long, later]


async def test_tenants_take_turns_across_lines(broker):
    bulk = [await broker.submit(tenant="bulk", plugins=each) for each in ([], ["a"], [], ["a"])]
    few = [await broker.submit(tenant="few") for _ in range(2)]
    claims = await (await broker.join("w", plugins=["a"])).claim(8)
    assert ids(claims) == [bulk[0], few[0], bulk[1], few[1], *bulk[2:]]


async def test_only_a_worker_that_can_run_a_job_is_woken_for_it(broker, wakes):
    roomy, equipped = await broker.join("roomy"), await broker.join("equipped", plugins=["dry"])
    await roomy.claim(8)
    await equipped.claim(2)
    wakes.listen(roomy, equipped)
    for plugins in (["dry"], ["nobody's"], []):
        await broker.submit(plugins=plugins)
    assert wakes.read() == [("equipped", ""), ("roomy", "")]


async def test_a_worker_that_is_too_small_wakes_a_larger_one(broker, wakes):
    small, large = await broker.join("small"), await broker.join("large", context=8000)
    await small.claim(8)
    await large.claim(2)
    wakes.listen(small, large)
    await broker.submit(prompt=[1] * 3000)
    await small.claim(8)
    assert wakes.read() == [("small", ""), ("large", "")]


async def test_a_fault_sends_a_job_elsewhere_and_its_success_is_told_back(broker, wakes):
    sick, sound = await broker.join("sick"), await broker.join("sound")
    job_id = await broker.submit()
    [claim] = await sick.claim()
    assert await sick.claim(writes=[holding(claim, hands_back=True, cause="fault")]) == []
    [claim] = await sound.claim()
    wakes.listen(sick)
    await sound.write(claim, 0, 1, ending=COMPLETED)
    assert wakes.read() == [("sick", job_id)]


async def test_a_lone_worker_retries_its_own_fault_up_to_the_last_attempt(broker):
    worker, _ = await broker.join("lone"), await broker.submit(max_attempts=3)
    claims = await worker.claim()
    for _ in range(2):
        claims += await worker.claim(writes=[holding(claims[-1], hands_back=True, cause="fault")])
    assert [claim.is_suspect for claim in claims] == [False, False, True]


async def test_a_job_that_fills_a_context_stays_unless_a_larger_worker_can_continue_it(broker):
    small, job_id = await broker.join("small", plugins=["a"]), await broker.submit(plugins=["a"])
    outgrown = [holding(await small.begin(), 1, cause="outgrown")]
    await broker.join("no plugin", context=8000)
    await broker.join("other weights", context=8000, plugins=["a"], weights="other")
    await small.claim(writes=outgrown)
    assert await broker.status(job_id) is Status.IN_PROGRESS
    large = await broker.join("large", context=8000, plugins=["a"])
    assert await small.claim(writes=outgrown) == []
    assert ids(await large.claim()) == [job_id]


async def test_other_weights_continue_a_job_only_if_asked_and_as_the_last_resort(broker):
    job_id, first, same = await broker.submit(), await broker.join("a"), await broker.join("b")
    await first.begin()
    await first.claim(leaving=True)
    willing = await broker.join("willing", weights="new", continues_across_weights=True)
    assert await willing.claim() == []
    await same.claim(leaving=True)
    assert await (await broker.join("unasked", weights="new")).claim() == []
    assert ids(await willing.claim()) == [job_id]


@pytest.mark.parametrize(
    ("peers", "is_kept"),
    [
        ([], False),
        ([{}], False),
        ([{"weights": "new"}], True),
        ([{"fingerprint": "other"}], True),
        ([{"weights": "new"}, {}], False),
        ([{"weights": "new"}, {"context": 2}], True),
        ([{"weights": "new", "continues_across_weights": True}], False),
    ],
)
async def test_a_draining_worker_keeps_what_the_others_cannot_continue(broker, peers, is_kept):
    old, begun = await broker.join("old"), await broker.submit()
    write = holding(await old.begin(), 1)
    fresh = await broker.submit()
    for number, peer in enumerate(peers):
        await broker.join(f"peer {number}", **peer)
    assert await old.drain(write) == []
    assert await broker.status(begun) is (Status.IN_PROGRESS if is_kept else Status.QUEUED)
    assert await broker.status(fresh) is Status.QUEUED


async def test_the_last_worker_of_its_weights_takes_over_what_its_peers_handed_back(broker):
    first, last, job_id = (
        await broker.join("first"),
        await broker.join("last"),
        await broker.submit(),
    )
    await broker.join("new", weights="new")
    await first.drain(holding(await first.begin(), 1))
    assert ids(await last.drain()) == [job_id]


async def test_a_draining_worker_stays_for_a_job_that_it_has_no_room_for_yet(broker):
    old, job_id = await broker.join("old"), await broker.submit()
    await old.claim(0, writes=[holding(await old.begin(), 1, hands_back=True)])
    await broker.join("new", weights="new")
    full = [Room(0, 0) for _ in Lane]
    drain = partial(old.consumer.exchange, [], full, report=old.report, draining=True)
    assert not (await drain()).has_left
    await broker.producer.cancel(job_id)
    assert (await drain()).has_left


async def test_a_draining_worker_leaves_nothing_to_a_peer_that_has_fallen_silent(broker, server):
    old, job_id = await broker.join("old"), await broker.submit()
    await broker.join("dead")
    await broker.join("new", weights="new")
    server.client.zincrby(pool_key(POOL, Kind.HEARTBEATS), -2000, "dead")
    await old.drain(holding(await old.begin(), 1))
    assert await broker.status(job_id) is Status.IN_PROGRESS


@pytest.mark.parametrize("seed", range(10))
async def test_each_worker_claims_all_that_it_can_run_and_nothing_else(broker, server, seed):
    rng = random.Random(seed)

    def some_plugins():
        return set(rng.sample("abc", rng.randint(0, 2)))

    waiting = {}
    for _ in range(40):
        plugins, length = some_plugins(), rng.choice([1, 99, 100, 199, 200, 500])
        where = {"lane": rng.choice(list(Lane)), "tenant": rng.choice("xyz")}
        waiting[await broker.submit(plugins=plugins, prompt=[1] * length, **where)] = (
            plugins,
            length,
        )
    fleet = [(some_plugins(), rng.choice([100, 200, 400])) for _ in range(4)]
    for number, (plugins, context) in enumerate([*fleet, (set("abc"), 501)]):
        worker = await broker.join(f"worker {number}", plugins=plugins, context=context)
        claimed = ids(await worker.claim(99, tokens=10**6))
        runnable = [i for i, job in waiting.items() if job[0] <= plugins and job[1] < context]
        assert sorted(claimed) == sorted(runnable)
        waiting = {job_id: job for job_id, job in waiting.items() if job_id not in claimed}
    assert not [
        key for kind in ("line", "turns") for key in server.client.keys(f"*{POOL}}}:{kind}*")
    ]
