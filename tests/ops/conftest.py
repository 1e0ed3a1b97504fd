import pytest

from tests.ops.serving import serving
from tests.support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def real_model_flag(card):
    return f"--model=small={card.folder}"


@pytest.fixture(scope="session")
def model_flag(tmp_path_factory):
    """A random model that loads at once, with room for a job that outlasts any test."""
    folder = tmp_path_factory.mktemp("model") / "a, b"
    return f"--model=small={make_checkpoint(folder, max_position_embeddings=100_000)}"


@pytest.fixture(scope="package")
def fleet_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="package")
def fleet(fleet_folder, real_model_flag):
    """One `tokenmill serve` with its defaults and the real model. Leave it working."""
    with serving(fleet_folder, real_model_flag) as fleet:
        assert fleet.url
        yield fleet


@pytest.fixture
def store_url(fleet):
    """The embedded store of `fleet`, through which its worker takes jobs."""
    return fleet.children("api")[0].environ()["TOKENMILL_REDIS_URL"]
