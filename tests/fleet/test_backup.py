"""The steps of docs/operations.md, under "Backup and restore"."""

import shutil
import subprocess

import pytest

from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.api.admin.conftest import ADMIN_KEY, client_of
from tests.api.batches.rig import answers, row, start_batch, start_chores, wait_for_batch
from tests.support.observing import find_program

ROWS = [row(str(number)) for number in range(40)]


@pytest.mark.slow
def test_a_backup_of_a_running_fleet_goes_on_where_it_was_taken(fleet, tmp_path):
    api, second = fleet.start_api(admin_keys=[ADMIN_KEY]), f"second={fleet.card.folder}"
    worker, chores = fleet.start_worker(), start_chores(fleet, batch_window=8)
    admin = client_of(api, ADMIN_KEY)
    key = admin.post("/v1/admin/keys", json={"tenant": "acme"}).json()["key"]
    admin.post("/v1/admin/models", json={"model": second}).raise_for_status()
    stored = api.client(api_key=key).responses.create(model=ROWS[0]["body"]["model"], input="Hi")
    worker.kill()
    batch = start_batch(api.client(api_key=key), ROWS)
    wait_for(lambda: fleet.unfinished() == 8, "a full window")

    (backup := tmp_path / "restored" / "store").mkdir(parents=True)
    command = [find_program("redis-cli", "redis-tools"), "-u", fleet.redis_url]
    fleet.store.client.config_set("repl-diskless-sync-delay", 0)
    subprocess.run([*command, "--rdb", backup / "dump.rdb"], check=True, capture_output=True)
    shutil.copytree(fleet.folder / "data", backup.parent / "data")
    for process in (api, chores):
        process.kill()

    with Fleet(backup.parent, fleet.card, appendonly="no") as restored:
        restored.store.client.config_set("appendonly", "yes")
        restored.start_worker(wait=False)
        start_chores(restored, wait=False)
        api = restored.start_api()
        client, http = api.client(api_key=key), client_of(api, key)
        assert client.responses.retrieve(stored.id).output_text == stored.output_text
        assert [model.id for model in client.models.list()][1:] == ["second"]
        batch = wait_for_batch(client, batch)
        assert answers(client, batch) == [(each["custom_id"],) * 2 for each in ROWS]
        assert sum(each["requests"] for each in http.get("/v1/usage").json()["data"]) == 41
