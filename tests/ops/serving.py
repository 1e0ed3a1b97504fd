"""`tokenmill serve` as a user runs it."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil

from harness.waiting import wait_for, wait_for_empty

TOKENMILL = [sys.executable, "-m", "tokenmill_ops"]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if "TOKENMILL_" not in name}
    return inherited | {"HF_HUB_OFFLINE": "1"} | variables


class Serve:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, pattern):
        def search():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_exited, self.output
            return match

        return wait_for(search, pattern, seconds=240)

    @property
    def url(self):
        return self.wait_for_output(r"serving at (\S+)\n")[1]

    def children(self, word=None):
        """All of them, or those with this word in their command line."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if word is None or word in child.cmdline():
                    found.append(child)
        return found


@contextmanager
def serving(folder, *flags, **variables):
    log = folder / "output"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*TOKENMILL, "serve", "--port=0", f"--data-dir={folder / 'my data'}", *flags],
            env=environment(**variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Serve(process, log)
    finally:
        process.terminate()
        process.wait()
        print(log.read_text())


def is_gone(process):
    """An orphan stays a zombie where the first process reaps none, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    wait_for_empty(lambda: [each for each in processes if not is_gone(each)], "processes to end")


def is_ready(url):
    try:
        return httpx.get(f"{url}/ready").is_success
    except httpx.TransportError:
        return False
