import httpx
import pytest

from harness.fleet import Fleet
from harness.waiting import PATIENCE_SECONDS, wait_for
from tests.api.batches.rig import start_chores

ADMIN_KEY = "the-admins-key"


def client_of(api, key):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.Client(
        base_url=api.url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False
    )


class Office:
    """Two front ends, chores and a worker. Tests share it, so each takes tenants of its own."""

    def __init__(self, fleet):
        self.fleet = fleet
        settings = {"admin_keys": [ADMIN_KEY], "api_keys": ["old:old-key"], "log_format": "json"}
        self.apis = [fleet.start_api(wait=False, shards=2, **settings) for _ in range(2)]
        self.admin = client_of(self.apis[0], ADMIN_KEY)
        fleet.start_worker(wait=False, step_seconds=0.002)
        self.chores = start_chores(fleet, batch_window=8)
        wait_for(lambda: all(api.answers() for api in self.apis), "the front ends")
        wait_for(lambda: self.admin.get("/v1/fleet").json()["workers"], "the worker")

    def add_key(self, tenant):
        return self.admin.post("/v1/admin/keys", json={"tenant": tenant}).raise_for_status().json()

    def tenant(self, name):
        """A plain client and the SDK, at the front end that has just made their key."""
        key = self.add_key(name)["key"]
        return client_of(self.apis[0], key), self.apis[0].client(api_key=key)


@pytest.fixture(scope="package")
def office(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("office"), card) as fleet:
        yield Office(fleet)
