import pytest

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.api.batches.rig import start_chores


@pytest.fixture(scope="package")
def mill(tmp_path_factory, card):
    """Chores with a small window, and two models of which each has a worker."""
    with Fleet(tmp_path_factory.mktemp("mill"), card) as fleet:
        models = [f"{name}={card.folder}" for name in (MODEL, "second")]
        fleet.start_api(model=models, wait=False)
        for model in models:
            fleet.start_worker(model=model, wait=False, step_seconds=0.001)
        start_chores(fleet, model=models, batch_window=16)
        wait_for(fleet.api.answers)
        yield fleet


@pytest.fixture
def client(mill):
    """Checks every reply against the SDK's types."""
    return mill.client(_strict_response_validation=True)
