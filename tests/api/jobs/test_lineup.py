"""Which models a process keeps open, as the roster changes."""

import time

import pytest

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.roster import Roster, StoredModel
from tokenmill.catalog import pool_for
from tokenmill.errors import RequestError
from tokenmill.settings import ApiSettings
from tokenmill_api.jobs import lineup
from tokenmill_api.jobs.pools import Pools


def roster_of(source, **fields):
    fields = {"id": "1", "pool": pool_for("late=x"), "at": time.time()} | fields
    return Roster(models={"late": StoredModel(name="late", source=str(source), **fields)})


@pytest.fixture
def keeper(monkeypatch):
    monkeypatch.setattr(lineup, "_RECHECK_SECONDS", 0)
    return lineup.ModelKeeper(ApiSettings(), [])


async def test_a_model_that_cannot_be_opened_here_gets_503_until_it_can(
    keeper, store, card, tmp_path, caplog
):
    (folder := tmp_path / "mounted").mkdir()
    roster, pools = roster_of(folder), Pools(store, [])
    await keeper.start(store, roster)
    pools.arrange(keeper.lineup)
    assert "has no config.json" in caplog.text
    with pytest.raises(RequestError) as refusal:
        pools.named("late")
    assert (refusal.value.status, refusal.value.code) == (503, "model_loading")

    folder.rmdir()
    folder.symlink_to(card.folder)
    for _ in range(2):  # one may find the last try still under way
        await keeper.start(store, roster)
    pools.arrange(keeper.lineup)
    assert pools.named(None).model.card.name == "late"


async def test_a_removed_model_is_closed_once_its_last_job_has_gone(keeper, store, server, card):
    roster = roster_of(card.folder, is_removed=True, at=time.time() - 3600)
    server.client.zadd(retained := pool_key(pool_for("late=x"), Kind.RETAINED), {"job": 1})
    await keeper.start(store, roster)
    assert (keeper.lineup.served, len(keeper.lineup.removed)) == ([], 1)
    server.client.delete(retained)
    await keeper.follow(store, roster)
    assert not keeper.lineup.removed
