"""Front ends and workers as real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import signal

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["__main__", "tokenmill_api.main", "tokenmill_worker.main", "harness.scripted"]
)


class Process:
    """Runs `target(*arguments)`, with its output in a file."""

    def __init__(self, log_path, target, *arguments):
        self._log_path = log_path
        log_path.touch()
        self._process = _CONTEXT.Process(target=_run, args=(log_path, target, arguments))
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def is_alive(self):
        return self._process.is_alive()

    def wait(self, seconds=60):
        """Its exit status."""
        self._process.join(seconds)
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self.wait()

    def terminate(self):
        self._process.terminate()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)


def _run(log_path, target, arguments):
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    target(*arguments)


def run_api(settings):
    from tokenmill_api.main import run

    run(settings)


def run_worker(settings, step_seconds):
    """With `step_seconds` the forward pass is scripted and takes that long. None is the model."""
    from harness.scripted import ScriptedModel
    from tokenmill_worker.main import run

    def load_scripted(card, *, kv_cache_tokens, **_):
        num_blocks = (kv_cache_tokens or 65536) // 16
        return ScriptedModel(card, num_blocks=num_blocks, step_seconds=step_seconds)

    if step_seconds is None:
        run(settings)
    else:
        run(settings, load_scripted)
