"""`tokenmill serve` with a model that comes from a hub."""

import json

import httpx
import pytest

from tests.ops.serving import serving
from tests.support.checkpoints import make_checkpoint
from tests.support.hub import REPOSITORY, Hub
from tests.worker.loading.test_through_transformers import REMOTE_CODE, tiny_card
from tokenmill.catalog import open_model
from tokenmill_worker.model.checkpoint import weights_digest

FLAGS = ("--device=cpu", "--kernels=torch")


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        yield hub


def complete(url):
    body = {"model": REPOSITORY, "prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=240)
    assert reply.json()["usage"]["completion_tokens"] == 4


def identity_of_the_worker(url):
    (worker,) = httpx.get(f"{url}/v1/fleet").json()["workers"]
    return worker["abilities"]["fingerprint"], worker["weights"]


def identity_of(folder):
    return open_model(str(folder)).fingerprint, weights_digest(folder)


def test_a_late_worker_loads_the_commit_that_the_fleet_began_with(hub, tmp_path):
    first = make_checkpoint(tmp_path / "first")
    hub.push(first)
    flags = (f"--model={REPOSITORY}", "--workers=0:1", *FLAGS)
    with serving(tmp_path, *flags, **hub.variables) as fleet:
        url = fleet.url
        hub.push(make_checkpoint(tmp_path / "second", seed=1, rope_theta=500))
        complete(url)
        assert identity_of_the_worker(url) == identity_of(first)
    assert len([path for path in hub.requests if path.endswith("/main")]) == 1


@pytest.mark.slow
def test_a_cached_model_is_served_while_the_hub_is_silent(hub, tmp_path):
    commit = hub.push(make_checkpoint(tmp_path / "first"))
    flags = (f"--model={REPOSITORY}", *FLAGS)
    with serving(tmp_path, *flags, **hub.variables) as fleet:
        fleet.wait_for_output("started the store")
    hub.is_silent = True
    with serving(tmp_path, *flags, **hub.variables) as fleet:
        complete(fleet.url)
        assert fleet.output.count(f"using {REPOSITORY} from the cache, at commit {commit}") == 1


def test_a_gated_model_without_a_token_says_what_to_do(hub, tmp_path):
    hub.push(make_checkpoint(tmp_path / "first"))
    hub.gate_token = "hf_right"
    with serving(tmp_path, f"--model={REPOSITORY}", **hub.variables) as fleet:
        assert fleet.process.wait() == 1
    line = fleet.output.splitlines()[-1]
    assert line.startswith("tokenmill: error: ") and "is gated" in line and "HF_TOKEN" in line


@pytest.mark.slow
def test_a_models_own_code_comes_from_its_revision(hub, tmp_path):
    folder = tmp_path / "first"
    names = {"AutoConfig": "home.HomeConfig", "AutoModelForCausalLM": "home.HomeModel"}
    config = tiny_card(folder, "gpt2").config | {"model_type": "home", "auto_map": names}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "home.py").write_text(REMOTE_CODE)
    hub.push(folder, "v1")
    (folder / "home.py").write_text("raise RuntimeError('this is the code of main')")
    hub.push(folder)
    flags = (f"--model={REPOSITORY}@v1", "--trust-remote-code", *FLAGS)
    with serving(tmp_path, *flags, **hub.variables) as fleet:
        complete(fleet.url)
