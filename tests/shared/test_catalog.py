import pytest

from tests.support.checkpoints import make_checkpoint
from tokenmill.catalog import open_model, pin_model, pool_for, split_model
from tokenmill.errors import StartupError


@pytest.mark.parametrize(
    ("model", "name", "source"),
    [
        ("acme/tiny", "acme/tiny", "acme/tiny"),
        ("acme/tiny@v1", "acme/tiny", "acme/tiny@v1"),
        ("acme/tiny@refs/pr/1", "acme/tiny", "acme/tiny@refs/pr/1"),
        ("house=acme/tiny@lr=3", "house", "acme/tiny@lr=3"),
        ("house@2=acme/tiny", "house@2", "acme/tiny"),
    ],
)
def test_the_name_and_the_pool_leave_out_the_revision(model, name, source):
    assert split_model(model) == (name, source)
    assert pool_for(model) == pool_for(f"{name}=another/model")


def test_a_folder_with_an_at_sign_stays_a_folder(tmp_path):
    make_checkpoint(tmp_path / "tiny")
    folder = make_checkpoint(tmp_path / "tiny@v1")
    for model, name in [(str(folder), str(folder)), (f"house={folder}", "house")]:
        card = open_model(model)
        assert (card.name, card.folder, pin_model(model)) == (name, folder, model)
    assert pool_for(str(folder)) != pool_for(str(tmp_path / "tiny"))


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(StartupError, match=r"names a revision, but .* is a folder"):
        open_model(f"{make_checkpoint(tmp_path / 'tiny')}@v1")


@pytest.mark.parametrize("model", ["acme/tiny@", "@v1", "acme/tiny@../v1", "a=acme/tiny@/v1"])
def test_a_malformed_revision_is_refused(model):
    with pytest.raises(StartupError, match="nor SOURCE@REVISION"):
        open_model(model)
