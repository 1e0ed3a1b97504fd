import pytest
from hypothesis import HealthCheck, settings

from tests.support import MODEL
from tokenmill.catalog import open_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def card():
    """The real test model, with its weights on disk."""
    return open_model(MODEL, weights=True)
