import asyncio

import pytest

from harness.waiting import wait_for_at_most
from tokenmill.broker.store import Store


@pytest.fixture
async def store(server):
    """Just after a burst, so that its next call closes spare connections."""
    async with Store(server.url) as store:
        await asyncio.gather(*(store.command("BLPOP", "nothing", 0.01) for _ in range(8)))
        await store.close_spare_connections()
        assert len(server.client.client_list()) > 8
        yield store


async def after(iterations, work):
    for _ in range(iterations):
        await asyncio.sleep(0)
    return await work


@pytest.mark.parametrize("lead", range(-4, 5))
async def test_closing_spare_connections_never_cuts_a_command_off(server, store, lead):
    closing, command = store.close_spare_connections(), store.command("ECHO", "a")
    assert await asyncio.gather(after(lead, closing), after(-lead, command)) == [None, b"a"]
    await store.close_spare_connections()
    wait_for_at_most(server.client.client_list, 2, "the spare connections to close")


async def test_bursts_on_a_healthy_store_never_say_that_it_is_away(broker, caplog):
    async def close_spares():
        while True:
            await broker.store.close_spare_connections()
            await asyncio.sleep(0)

    closing = asyncio.create_task(close_spares())
    for size in (24, 1, 8, 2) * 3:
        await asyncio.gather(*(after(number, broker.submit()) for number in range(size)))
    closing.cancel()
    assert broker.store.settled and "is away" not in caplog.text
