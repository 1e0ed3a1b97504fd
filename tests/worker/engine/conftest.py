import pytest

from tests.support.checkpoints import make_checkpoint
from tokenmill.catalog import open_model


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A card whose tokens are bytes, so that a row of logits costs next to nothing."""
    return open_model(str(make_checkpoint(tmp_path_factory.mktemp("tiny"))))
