"""Real engines on loopback, as processes that a test can kill, freeze and start again."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from harness.gguf import write_gguf
from harness.waiting import free_port, wait_for
from tokenmill.catalog import ModelCard
from tokenmill.engines import task_flags

PROGRAMS = {"llama.cpp": "llama-server", "vllm": "vllm"}

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def engine_command(
    engine: str, card: ModelCard, folder: Path, *, sequences: int = 8, context: int = 1024
) -> list[str]:
    """With {port} in it. The program must be on PATH."""
    if (program := shutil.which(PROGRAMS[engine])) is None:
        raise RuntimeError(f"{PROGRAMS[engine]} is not on PATH; CONTRIBUTING.md says how to get it")
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    task, context = task_flags(engine, card.pooler), min(context, card.context_length)
    if engine == "vllm":
        sizes = [f"--max-num-seqs={sequences}", f"--max-model-len={context}", "--dtype=float32"]
        flags = ["--enforce-eager", "--enable-prompt-tokens-details"]
        return [program, "serve", str(card.folder), *address, *sizes, *flags, *task]
    if not (weights := folder / "model.gguf").exists():
        write_gguf(card, weights)
    sizes = ["--parallel", str(sequences), "--ctx-size", str(sequences * context)]
    if card.pooler:  # an input must fit in one pass
        sizes += ["--batch-size", str(context), "--ubatch-size", str(context)]
    return [program, "--model", str(weights), *address, *sizes, "--cache-ram", "0", *task]


class EngineServer:
    """It keeps its port from one start to the next."""

    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self._command = [word.replace("{port}", str(port)) for word in command]
        self._log_path = log_path
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.http.close()

    def start(self) -> None:
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                env=_VARIABLES | dict(os.environ),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self._is_ready, "the engine", seconds=600)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process:
            self._process.wait()
        self._process = None

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _is_ready(self) -> bool:
        assert self._process and self._process.poll() is None, self._log_path.read_text()
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False
