import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness import MODEL
from harness.fleet import Fleet
from harness.processes import preload
from harness.redis_server import RedisServer
from tests.support.caches import fill_caches
from tokenmill.broker.store import Store
from tokenmill.catalog import open_model
from tokenmill_ops.supervisor.placement import find_cores

# Each holds torch and a few fleets, and takes one of the harness's 20 blocks of ports.
MOST_PROCESSES = 8

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
preload("tests.support.preload")

# A shell's background job ignores SIGINT, and the processes that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--without-slow",
        action="store_true",
        help="leave out the tests marked slow, unless -k, -m or their file's name asks for them",
    )


def pytest_collection_modifyitems(config, items):
    if not config.option.without_slow or config.option.keyword or config.option.markexpr:
        return
    named = _named_paths(config)
    slow = [item for item in items if item.get_closest_marker("slow") and item.path not in named]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


def pytest_collection_finish():
    # A full collection over torch and transformers would stall a test that is timing a lease.
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """What `-n auto` means. Many tests mostly wait, so there are more processes than cores."""
    named = _named_paths(config)
    if len(named) == 1 and named.pop().is_file():
        return 0  # a file's tests stay in one process anyway
    return min(2 * len(find_cores()), MOST_PROCESSES)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    # torch's threads would spin while they wait for one that has lost its core to another test.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    fill_caches()


def _named_paths(config):
    folder = config.invocation_params.dir
    return {Path(os.path.normpath(folder / word.partition("::")[0])) for word in config.args}


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def store(server):
    async with Store(server.url) as store:
        yield store


@pytest.fixture(scope="session")
def card():
    """The real test model, with its weights on disk."""
    return open_model(MODEL, weights=True)


@pytest.fixture
def fleet(tmp_path, card):
    """A store for this test alone. The test starts front ends, and workers on a scripted model."""
    with Fleet(tmp_path, card) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, card):
    """A running fleet on the scripted model, shared by the tests that break nothing."""
    with Fleet(tmp_path_factory.mktemp("scripted"), card) as fleet:
        fleet.start_api()
        fleet.start_worker()
        yield fleet


@pytest.fixture(scope="session")
def real(tmp_path_factory, card):
    """The same on the real model."""
    with Fleet(tmp_path_factory.mktemp("real"), card, scripted=False) as fleet:
        fleet.start_api()
        fleet.start_worker()
        yield fleet
