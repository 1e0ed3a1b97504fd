"""The fence around a batch, and the outboxes, on a real store with no process between."""

import pytest

from tokenmill.broker.keys import LEDGER, Kind, ledger_key, pool_key
from tokenmill_api.ledger.agenda import Chore, LeaseLost
from tokenmill_api.ledger.ledger import Change, Checkpoint, Ledger
from tokenmill_api.ledger.records import Batch, BatchStatus
from tokenmill_api.routes.batches import BatchRequest, _new_batch
from tokenmill_api.webhooks.outboxes import Outboxes

CHECKPOINT = Checkpoint(rows_path="rows")


async def new_batch(ledger, tenant="acme"):
    asked = BatchRequest(input_file_id="file", endpoint="/v1/completions")
    return await ledger.add(Batch, _new_batch(asked, tenant, 60), None, Chore.FEED)


async def take_turn(ledger):
    [offered], _ = await ledger.agenda.take({Chore.FEED: 5})
    return offered, await ledger.agenda.begin(offered)


async def end_batch(ledger, tenant):
    batch = await new_batch(ledger, tenant)
    await ledger.commit((await take_turn(ledger))[1], batch, Change(status=BatchStatus.FAILED))


async def test_an_offer_that_runs_twice_begins_once(store):
    ledger = Ledger(store)
    await new_batch(ledger)
    offered, turn = await take_turn(ledger)
    assert turn and await ledger.agenda.begin(offered) is None
    assert (await ledger.agenda.take({Chore.FEED: 5}))[0] == []


async def test_a_tenants_many_batches_do_not_hold_up_anothers_first(store, server):
    ledger, agenda = Ledger(store), ledger_key(Kind.AGENDA, Chore.FEED)
    many = [(await new_batch(ledger)).id for _ in range(600)]
    first = await new_batch(ledger, "other")
    now_ms = server.client.zscore(agenda, first.id)
    server.client.zadd(agenda, dict.fromkeys(many, now_ms - 10_000) | {first.id: now_ms - 100})
    [turn], _ = await ledger.agenda.take({Chore.FEED: 1})
    assert turn.subject == first.id


async def test_a_batch_shares_with_its_tenants_unfinished_ones(store):
    ledger = Ledger(store)
    await end_batch(ledger, "acme")
    batch = await new_batch(ledger)
    await ledger.commit((await take_turn(ledger))[1], batch, Change(), CHECKPOINT)
    await new_batch(ledger)
    await new_batch(ledger, "other")
    assert (await ledger.progress(batch.id)).sharers == 2


async def test_a_commit_counts_once_and_only_under_the_lease(store, server):
    ledger = Ledger(store)
    batch = await new_batch(ledger)
    _, frozen = await take_turn(ledger)
    server.client.zadd(ledger_key(Kind.AGENDA, Chore.FEED), {batch.id: 0})
    _, successor = await take_turn(ledger)

    with pytest.raises(LeaseLost):
        await ledger.commit(frozen, batch, Change(), CHECKPOINT, b"stale\n")
    await ledger.agenda.release(frozen, None)
    await ledger.commit(successor, batch, Change(), CHECKPOINT, b"fresh\n")
    with pytest.raises(LeaseLost):
        await ledger.commit(successor, batch, Change(), CHECKPOINT, b"fresh\n")
    assert await ledger.unspilled_results(batch.id) == b"fresh\n"


async def test_a_cancellation_outlives_the_stage_that_it_interrupts(store):
    ledger = Ledger(store)
    batch = await new_batch(ledger)
    _, turn = await take_turn(ledger)
    await ledger.cancel(batch.id)
    await ledger.commit(turn, batch, Change(status=BatchStatus.IN_PROGRESS), CHECKPOINT)
    assert (await ledger.progress(batch.id)).batch.status is BatchStatus.CANCELLING


async def test_events_are_kept_only_while_a_tenant_has_a_webhook(store, server):
    ledger, outbox = Ledger(store), pool_key(LEDGER, Kind.OUTBOX, "acme")
    await end_batch(ledger, "acme")
    assert await Outboxes(store, [], ["acme"]).watch() == set()
    await end_batch(ledger, "acme")
    await end_batch(ledger, "other")
    assert server.client.keys("*outbox*") == [outbox]

    server.client.zadd(pool_key(LEDGER, Kind.HOOKED), {"acme": 0})
    await Outboxes(store, [], []).watch()
    await end_batch(ledger, "acme")
    assert server.client.zcard(outbox) == 1 and server.client.ttl(outbox) > 0


@pytest.mark.parametrize(
    ("age", "pause", "is_last"), [(40, 40, False), (7200, 3600, False), (73 * 3600, 3600, True)]
)
async def test_an_event_waits_as_long_as_it_is_old_up_to_an_hour(
    store, server, age, pause, is_last
):
    outboxes, outbox = Outboxes(store, [], ["acme"]), pool_key(LEDGER, Kind.OUTBOX, "acme")
    now, _ = server.client.time()
    server.client.zadd(outbox, {f"1 batch.failed batch_1 {(now - age) * 1000}": 0})
    [notice] = await outboxes.take("acme")
    assert (notice.is_last_attempt, await outboxes.take("acme")) == (is_last, [])
    assert pause <= server.client.zscore(outbox, notice.entry) / 1000 - now < pause + 30
