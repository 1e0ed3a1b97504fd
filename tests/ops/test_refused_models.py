"""What the built-in engine cannot run ends a command before its weights are downloaded."""

import subprocess
import sys

import httpx
import pytest

from harness.waiting import free_port, wait_for
from tests.ops.serving import TOKENMILL, environment, is_ready, serving
from tests.ops.test_fresh_interpreter import PROBE
from tests.support.checkpoints import make_checkpoint
from tests.support.configs import HYBRID_QWEN, with_config
from tests.support.hub import REPOSITORY, Hub
from tokenmill.errors import StartupError
from tokenmill_ops.supervisor.preflight import download_weights


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        hub.push(with_config(tmp_path / "hybrid", HYBRID_QWEN))
        yield hub
    assert not [path for path in hub.requests if "safetensors" in path]


@pytest.mark.parametrize(
    "words", [["serve", "--port=0", "--workers=0:2"], ["worker"]], ids=["serve", "worker"]
)
def test_it_is_refused_from_its_config(hub, server, words):
    flags = [f"--model={REPOSITORY}", f"--redis-url={server.url}"]
    command = [sys.executable, "-c", PROBE, *words, *flags]
    done = subprocess.run(command, env=environment(**hub.variables), capture_output=True, text=True)
    line = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and "recurrent layers" in line and "--engine" in line
    # A worker imports torch while its child reads the config.
    assert done.stdout.split() == ["loaded:", *(["torch"] if words == ["worker"] else [])]


@pytest.mark.parametrize("flag", ["--chat-template=missing.jinja", "--reply-format=qwen"])
def test_a_bad_override_ends_serve_before_it_asks_the_hub(hub, server, flag):
    flags = [f"--model={REPOSITORY}", f"--redis-url={server.url}", "--port=0", flag]
    variables = environment(**hub.variables)
    done = subprocess.run(
        [*TOKENMILL, "serve", *flags], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and flag.partition("=")[0] in done.stderr.splitlines()[-1]
    assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize("words", [["serve", "--port=0", "--workers=0:1"], ["worker"]], ids=str)
def test_so_is_int8_on_a_model_that_is_not_native(hub, server, tmp_path, words):
    hub.push(with_config(tmp_path / "gpt2", {"model_type": "gpt2"}))
    flags = [f"--model={REPOSITORY}", f"--redis-url={server.url}", "--quantize=int8"]
    variables = environment(**hub.variables)
    done = subprocess.run(
        [*TOKENMILL, *words, *flags], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and "int8 cannot be applied" in done.stderr.splitlines()[-1]


def test_it_is_served_for_an_attached_engine(hub, tmp_path):
    engine = ("--engine=vllm", "--engine-command=vllm serve {model} --port {port}")
    flags = (f"--model={REPOSITORY}", "--workers=0:1", *engine)
    with serving(tmp_path, *flags, **hub.variables) as fleet:
        assert httpx.get(f"{fleet.url}/v1/models").json()["data"][0]["max_model_len"] == 4000


@pytest.mark.slow
def test_a_lone_front_end_serves_it(hub, server):
    port = free_port()
    flags = [f"--model={REPOSITORY}", f"--redis-url={server.url}", f"--port={port}"]
    with subprocess.Popen([*TOKENMILL, "api", *flags], env=environment(**hub.variables)) as process:
        try:
            wait_for(lambda: is_ready(f"http://127.0.0.1:{port}"))
            reply = httpx.post(f"http://127.0.0.1:{port}/tokenize", json={"prompt": "Hi"})
            assert reply.json()["max_model_len"] == 4000
        finally:
            process.kill()


def test_a_model_without_safetensors_is_refused_before_a_worker_starts(tmp_path):
    (make_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"neither model\.safetensors nor .*--engine"):
        download_weights(str(tmp_path))
