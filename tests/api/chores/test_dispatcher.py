"""rq's workers run the chores, each on its own thread and event loop."""

import asyncio
import queue
import threading
from contextlib import asynccontextmanager

import rq
from rq.serializers import JSONSerializer

from tokenmill.broker.store import Store
from tokenmill_api.chores.connection import connect
from tokenmill_api.chores.dispatcher import ChoreDispatcher
from tokenmill_api.chores.runner import ChoreRunner, Duty
from tokenmill_api.ledger.agenda import Agenda, Chore


@asynccontextmanager
async def dispatching(server, duty):
    @asynccontextmanager
    async def open_runner():
        name = "dispatcher" if threading.current_thread() is threading.main_thread() else "chore"
        async with Store(f"{server.url}?client_name={name}") as store:
            yield ChoreRunner(Agenda(store), {Chore.DISCARD: duty})

    async with open_runner() as runner:
        dispatcher = ChoreDispatcher(runner, connect(server.url), open_runner)
        running = asyncio.create_task(dispatcher.run())
        try:
            yield runner.agenda
        finally:
            running.cancel()
            await dispatcher.stop()


async def take(results):
    return await asyncio.to_thread(results.get, timeout=60)


async def test_chores_run_side_by_side_inside_their_rq_jobs(server):
    together, seen = threading.Barrier(2, timeout=60), queue.Queue()

    async def discard(turn):
        together.wait()  # it would stall a shared event loop for good
        seen.put((rq.get_current_job().description, asyncio.get_running_loop()))

    async with dispatching(server, Duty(discard, threads=2)) as agenda:
        for subject in "ab":
            await agenda.add(Chore.DISCARD, subject)
        loops = dict([await take(seen), await take(seen)])
    assert loops.keys() == {"discard a", "discard b"}
    assert len({asyncio.get_running_loop(), *loops.values()}) == 3
    assert not server.client.keys("*agenda*") and not server.client.smembers("rq:workers")


async def test_a_job_runs_a_chore_whatever_function_its_record_names(server, tmp_path):
    seen = queue.Queue()

    async def discard(turn):
        seen.put(turn.subject)

    chores = rq.Queue("tokenmill-discard", connect(server.url), serializer=JSONSerializer)
    chores.enqueue("os.mkdir", str(tmp_path / "made"))
    async with Store(server.url) as store:
        await Agenda(store).add(Chore.DISCARD, "a")
        [offer], _ = await Agenda(store).take({Chore.DISCARD: 1})
    # As release 1 names it.
    chores.enqueue("tokenmill_api.chores.discard", offer.chore, offer.subject, offer.lease)
    async with dispatching(server, Duty(discard, threads=1)):
        assert await take(seen) == "a"
    assert not (tmp_path / "made").exists() and chores.failed_job_registry.count == 1


async def test_a_connection_that_was_closed_between_chores_is_not_used(server, caplog):
    seen = queue.Queue()

    async def discard(turn):
        seen.put(turn.subject)

    async with dispatching(server, Duty(discard, threads=1)) as agenda:
        await agenda.add(Chore.DISCARD, "a")
        assert await take(seen) == "a"
        await asyncio.sleep(1)
        [idle] = [each for each in server.client.client_list() if each["name"] == "chore"]
        server.client.client_kill_filter(_id=idle["id"])
        await agenda.add(Chore.DISCARD, "b")
        assert await take(seen) == "b"
    assert "is away" not in caplog.text


async def test_stopping_has_a_running_chore_give_its_lease_back(server):
    started = queue.Queue()

    async def discard(turn):
        started.put(None)
        while True:
            turn.check()
            await asyncio.sleep(0.01)

    async with dispatching(server, Duty(discard, threads=1)) as agenda:
        await agenda.add(Chore.DISCARD, "a")
        await take(started)
        assert server.client.keys("*leases*")
    assert server.client.keys("*agenda*") and not server.client.keys("*leases*")
