"""Each look-up is a process of its own, since the hub's library reads its variables on import."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.hub import REPOSITORY, Hub

PROGRAM = """
import sys
from tokenmill import catalog, errors, hub, logs

logs.configure_logging("info")
hub._TIMEOUT_SECONDS = hub._TIMEOUT_SECONDS_IF_CACHED = 2
try:
    print(catalog.open_model(sys.argv[1], weights=sys.argv[2] == "True").folder, end="")
except errors.StartupError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        hub.push(make_checkpoint(tmp_path / "first", shards=2))
        yield hub


def run(hub, model=REPOSITORY, weights=True, **variables):
    command = [sys.executable, "-c", PROGRAM, model, str(weights)]
    variables = os.environ | hub.variables | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def fetch(*arguments, **options):
    """The model's folder, and the log."""
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout), result.stderr


def refusal(*arguments, **options):
    result = run(*arguments, **options)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    return result.stderr.splitlines()[-1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def forget_file_lists(hub):
    (trees,) = hub.home.glob("hub/*/trees")
    shutil.rmtree(trees)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1"])
def test_every_file_comes_from_the_revision_with_the_hub_or_without(hub, tmp_path, revision):
    second = make_checkpoint(tmp_path / "second", "qwen3", seed=1)
    commit = hub.push(second, revision)
    folder, log = fetch(hub, f"{REPOSITORY}@{revision}")
    assert contents(folder) == contents(second)
    assert f"is commit {commit}" in log
    hub.failure = 503
    assert fetch(hub, f"{REPOSITORY}@{revision}")[0] == folder
    assert "status 503" in refusal(hub)


def test_a_branch_is_followed_and_its_last_commit_remembered(hub, tmp_path):
    fetch(hub)
    commit = hub.push(make_checkpoint(tmp_path / "second", seed=1))
    assert fetch(hub)[0].name == commit
    folder, log = fetch(hub, HF_HUB_OFFLINE="1")
    assert (folder.name, "WARNING" in log) == (commit, False)


def test_a_cached_commit_asks_the_hub_only_for_what_is_missing(hub, tmp_path):
    pinned = f"{REPOSITORY}@{hub.revisions['main']}"
    fetch(hub, pinned, weights=False)
    assert contents(fetch(hub, pinned)[0]) == contents(tmp_path / "first")
    hub.requests.clear()
    fetch(hub, pinned)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("fault", "value", "cause"),
    [
        ("is_silent", True, "timed out"),
        ("failure", 500, "status 500"),
        ("failure", 429, "status 429"),
        ("failure", 401, "HF_TOKEN"),
    ],
)
def test_a_cached_model_opens_when_the_hub_fails_and_says_so(hub, fault, value, cause):
    folder, _ = fetch(hub)
    setattr(hub, fault, value)
    again, log = fetch(hub)
    (line,) = log.splitlines()
    assert again == folder
    assert all(part in line for part in ("WARNING", "from the cache", folder.name, cause))


def test_a_cache_that_another_program_filled_is_completed_or_else_used(hub, tmp_path):
    pinned = f"{REPOSITORY}@{hub.revisions['main']}"
    folder, _ = fetch(hub, pinned)
    forget_file_lists(hub)
    (folder / "tokenizer_config.json").unlink()
    assert contents(fetch(hub, pinned)[0]) == contents(tmp_path / "first")
    forget_file_lists(hub)
    hub.is_silent = True
    assert fetch(hub, pinned)[0] == folder


def test_a_cache_from_release_1_serves_without_the_hub_and_is_completed_with_it(hub, tmp_path):
    (tmp_path / "first" / "chat_template.json").write_text("{}")
    hub.push(tmp_path / "first")
    folder, _ = fetch(hub)
    (folder / "chat_template.json").unlink()
    again, log = fetch(hub, HF_HUB_OFFLINE="1")
    assert (again, "lacks its chat_template.json" in log) == (folder, True)
    assert (fetch(hub, f"{REPOSITORY}@{folder.name}")[0] / "chat_template.json").is_file()


def test_a_silent_hub_is_an_error_if_the_weights_are_not_cached(hub):
    fetch(hub, weights=False)
    hub.is_silent = True
    assert refusal(hub).endswith("from the hub: timed out")


def test_a_gated_model_names_the_gate_and_the_token(hub):
    hub.gate_token = "hf_right"
    line = refusal(hub)
    assert "is gated" in line and "set HF_TOKEN" in line
    line = refusal(hub, HF_TOKEN="hf_wrong")
    assert "is gated" in line and "has no access" in line and "hf_wrong" not in line
    assert fetch(hub, HF_TOKEN="hf_right")[0].name == hub.revisions["main"]


def test_a_model_that_is_absent_or_private_names_the_token(hub):
    assert "if it is private, set HF_TOKEN" in refusal(hub, "acme/secret")


def test_a_deleted_revision_is_refused_although_it_is_cached(hub):
    hub.revisions["v1"] = hub.revisions["main"]
    fetch(hub, f"{REPOSITORY}@v1")
    del hub.revisions["v1"]
    line = refusal(hub, f"{REPOSITORY}@v1")
    assert f"'{REPOSITORY}@v1'" in line and "no such branch, tag or commit" in line


def test_named_templates_and_shards_of_any_name_are_fetched_and_no_other_weights(hub, tmp_path):
    folder = make_checkpoint(tmp_path / "second")
    (folder / "model.safetensors").rename(folder / "layers-0.safetensors")
    index = '{"weight_map": {"lm_head.weight": "layers-0.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "consolidated.safetensors").write_text("the same weights, for another program")
    (folder / "chat_template.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    hub.push(folder)
    fetched, _ = fetch(hub)
    names = [{path.name for path in each.rglob("*")} for each in (folder, fetched)]
    assert names[0] - names[1] == {"consolidated.safetensors"}


@pytest.mark.parametrize("has_modules", [True, False])
def test_an_encoder_is_not_served_from_a_cache_that_may_lack_its_pooling(
    hub, tmp_path, has_modules
):
    encoder = make_checkpoint(tmp_path / "encoder", model_type="bert", architectures=["BertModel"])
    if has_modules:
        (encoder / "modules.json").write_text(json.dumps([{"type": "Transformer"}]))
    hub.push(encoder)
    folder, _ = fetch(hub, weights=False)
    (folder / "modules.json").unlink(missing_ok=True)
    hub.failure = 503
    if not has_modules:
        assert fetch(hub, weights=False)[0] == folder
        forget_file_lists(hub)
    assert "lacks the files that say how" in refusal(hub, weights=False)
