import signal

import pytest
from hypothesis import HealthCheck, settings

from harness import MODEL
from harness.fleet import Fleet
from tokenmill.catalog import open_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the processes that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
