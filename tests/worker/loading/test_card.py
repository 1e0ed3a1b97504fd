"""The child process that fetches a worker's model."""

import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from harness.waiting import wait_for
from tests.support.checkpoints import make_checkpoint
from tests.support.hub import REPOSITORY, Hub
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill.settings import WorkerSettings
from tokenmill_worker.loading.card import fetching_card

PARENT = f"""
from tokenmill.settings import WorkerSettings
from tokenmill_worker.loading.card import fetching_card

with fetching_card(WorkerSettings(model="{REPOSITORY}")) as wait_for_card:
    wait_for_card()
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "home") as hub:
        for name, value in hub.variables.items():
            monkeypatch.setenv(name, value)
        yield hub


def reader_of(parent):
    [child] = [each for each in parent.children() if fetching_card.__module__ in each.cmdline()]
    return child


def test_the_card_arrives_whole_and_the_weights_are_on_disk(hub, tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('a library speaks', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    source = make_checkpoint(tmp_path / "source")
    hub.push(source)
    with fetching_card(WorkerSettings(model=f"tiny={REPOSITORY}", max_model_len=40)) as wait:
        card = wait()
    expected = open_model(f"tiny={source}", max_model_len=40)
    assert replace(card, folder=source, tokenizer=expected.tokenizer) == expected
    assert card.tokenizer.definition == expected.tokenizer.definition
    assert (card.folder / "model.safetensors").is_file()
    assert "a library speaks" in capfd.readouterr().out


def test_a_child_that_is_killed_ends_the_start_with_its_status(hub):
    hub.is_silent = True
    with fetching_card(WorkerSettings(model=REPOSITORY)) as wait:
        reader_of(psutil.Process()).kill()
        with pytest.raises(StartupError, match=f"'{REPOSITORY}' exited with status -9"):
            wait()


def test_a_fetch_ends_with_a_parent_that_is_killed(hub):
    hub.is_silent = True
    with subprocess.Popen([sys.executable, "-c", PARENT], stderr=subprocess.PIPE) as parent:
        try:
            wait_for(lambda: hub.requests)
        finally:
            parent.kill()
        # The child holds this pipe too, and would write its error to it if it lived on.
        assert b"BrokenPipeError" not in parent.stderr.read()
