"""Pub/sub while the store refuses subscriptions, or is replaced behind its address."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from redis import OutOfMemoryError

from harness.redis_server import RedisServer
from harness.waiting import PATIENCE_SECONDS
from tests.support.servers import CURRENT_REDIS, SERVERS, OneAddress, installed
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.broker.subscriber import Subscriber


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr("tokenmill.broker.subscriber.TICK_SECONDS", 0.05)


class Recorder:
    def __init__(self, subscriber, channel):
        self.messages, self.catch_ups, self.ticks = [], 0, 0
        subscriber.add(channel, self)

    def on_message(self, message):
        self.messages.append(message)

    def on_subscribed(self):
        self.catch_ups += 1

    def on_tick(self):
        self.ticks += 1


@asynccontextmanager
async def subscribing(url):
    async with Store(url) as store:
        subscriber = Subscriber(store, "pool")
        running = asyncio.create_task(subscriber.run())
        try:
            yield store, subscriber
        finally:
            running.cancel()
            await asyncio.wait([running])


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def is_subscribed(server, channel):
    return server.client.pubsub_shardnumsub(channel) == [(channel, 1)]


async def check_refusal(server, refuse, allow, caplog):
    async with subscribing(server.url) as (_, subscriber):
        first = Recorder(subscriber, "open")
        await until(lambda: first.catch_ups)
        [connection] = server.client.client_list(_type="pubsub")

        refuse()
        second, refused = Recorder(subscriber, "open"), Recorder(subscriber, "new")
        await until(lambda: refused.catch_ups >= 3)
        server.client.spublish("open", "a")
        await until(lambda: first.messages == second.messages == [b"a"])
        assert (second.catch_ups, is_subscribed(server, "new")) == (1, False)
        assert caplog.text.count("refuses subscriptions") == 1

        allow()
        await until(lambda: is_subscribed(server, "new"))
        server.client.spublish("new", "b")
        await until(lambda: refused.messages == [b"b"])
        server.client.spublish("new", "c")  # behind any confirmation that was on its way
        await until(lambda: refused.messages == [b"b", b"c"])
        catch_ups, ticks = refused.catch_ups, refused.ticks
        await until(lambda: refused.ticks >= ticks + 2)
        assert refused.catch_ups == catch_ups
        assert [each["id"] for each in server.client.client_list("pubsub")] == [connection["id"]]


async def test_a_refused_listener_polls_and_the_others_keep_their_channels(server, caplog):
    def set_rule(rule):
        return lambda: server.client.execute_command("ACL SETUSER", "default", rule)

    await check_refusal(server, set_rule("-ssubscribe"), set_rule("+ssubscribe"), caplog)


@pytest.mark.parametrize("program", [CURRENT_REDIS])
async def test_the_same_on_a_redis_that_refuses_because_it_is_full(tmp_path, program, caplog):
    with RedisServer(tmp_path, server=installed(program)) as server:

        def fill():
            server.client.config_set("maxmemory", 1)
            with pytest.raises(OutOfMemoryError):
                server.client.execute_command("SSUBSCRIBE", "any")

        await check_refusal(server, fill, lambda: server.client.config_set("maxmemory", 0), caplog)


@pytest.mark.parametrize("program", SERVERS)
async def test_every_connection_follows_a_failover_behind_one_address(tmp_path_factory, program):
    with OneAddress(tmp_path_factory.mktemp("pair"), installed(program)) as pair:
        async with subscribing(pair.url) as (store, subscriber):
            listener = Recorder(subscriber, "channel")
            await until(lambda: listener.catch_ups)
            await asyncio.gather(
                *(store.command("XREAD", *["BLOCK", "1", "STREAMS", "a", "$"]) for _ in range(8))
            )

            pair.promote()
            pair.lead_to(pair.new)
            with suppress(StoreUnavailable):  # one refusal is enough for all of them
                await store.check_writable()
            await asyncio.gather(*(store.command("SET", key, 1) for key in range(8)))
            assert pair.new.client.dbsize() == 8

            await until(lambda: is_subscribed(pair.new, "channel") and listener.catch_ups == 2)
            await store.command("SPUBLISH", "channel", "a")
            await until(lambda: listener.messages == [b"a"])
