"""What third-party packages import is beyond static contracts, so this looks in `sys.modules`."""

import signal
import subprocess
import sys

import httpx
import pytest

from harness.waiting import free_port, wait_for
from tests.ops.serving import environment, is_ready
from tests.support.checkpoints import make_checkpoint
from tokenmill_ops.cli import COMMANDS

# The program itself, which names the heavy libraries that it holds when it exits or is asked.
PROBE = """
import atexit, signal, sys

def report(*_):
    heavy = {"torch", "triton", "numba", "transformers"} & {*sys.modules}
    print("loaded:", *sorted(heavy), flush=True)

atexit.register(report)
signal.signal(signal.SIGUSR1, report)
from tokenmill_ops.cli import main
main()
"""


def start(*arguments):
    command = [sys.executable, "-c", PROBE, *arguments]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True)


def loaded_by(process):
    return next(line for line in process.stdout if line.startswith("loaded:")).split()[1:]


@pytest.mark.parametrize("words", [[], *([command.__name__] for command in COMMANDS)], ids=str)
def test_help_loads_no_tensor_library(words):
    with start(*words, "--help") as process:
        assert (loaded_by(process), process.wait()) == ([], 0)


def test_a_front_end_loads_none_for_a_real_request(store_url, real_model_flag):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    request = {"model": "small", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    request |= {"logprobs": True, "response_format": {"type": "json_object"}}
    with start("api", real_model_flag, f"--port={port}", f"--redis-url={store_url}") as process:
        try:
            wait_for(lambda: is_ready(url))
            reply = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=None).json()
            assert reply["choices"][0]["logprobs"]["content"]
            process.send_signal(signal.SIGUSR1)
            assert loaded_by(process) == []
        finally:
            process.kill()


def test_the_probe_sees_torch_in_a_worker(store_url, tmp_path):
    (make_checkpoint(tmp_path) / "model.safetensors").unlink()  # so that it exits
    with start("worker", f"--model={tmp_path}", f"--redis-url={store_url}") as process:
        assert "torch" in loaded_by(process)
