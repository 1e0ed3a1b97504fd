"""Runs an engine for as long as this program's input is open, and then ends its process group.

    python keeper.py COMMAND...

The input is a pipe from the worker, which closes however the worker ends. A signal from the kernel
at the parent's death would reach only the first of an engine's processes.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_GRACE_SECONDS = 5.0


def keep(command: list[str]) -> None:
    """The keeper must lead its process group."""
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}")

    def wait_for(event: Callable[[], object]) -> None:
        event()
        is_over.set()

    for event in (lambda: os.read(0, 1), engine.wait):
        threading.Thread(target=wait_for, args=(event,), daemon=True).start()
    try:
        is_over.wait()
        if (status := engine.returncode) is not None:
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            print(f"{command[0]} {how}", flush=True)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            engine.wait(_GRACE_SECONDS)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    keep(sys.argv[1:])
