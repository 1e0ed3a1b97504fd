"""Runs containers' own command lines as processes, on loopback and the CPU, with the test model."""

import importlib.metadata
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import redis
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.waiting import free_port, wait_for
from tests.ops.deployment import requirements_for
from tests.ops.serving import TOKENMILL, environment
from tokenmill.settings import DEFAULT_MODEL
from tokenmill_ops.store import bundled_server


def distributions_in(target):
    """All that pip would install in an image."""
    seen, wanted = set(), [(Requirement(line), "") for line in requirements_for(target)]
    while wanted:
        requirement, asked_by = wanted.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": asked_by}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                lines = importlib.metadata.requires(name) or []
                wanted += [(Requirement(line), extra) for line in lines]
    return {name for name, _ in seen} | {"tokenmill"}


def modules_missing_from(target):
    present = distributions_in(target)
    return {
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if present.isdisjoint(map(canonicalize_name, owners))
    } - sys.stdlib_module_names


class Rehearsal(ExitStack):
    def __init__(self, folder, card):
        super().__init__()
        self._folder = folder
        self._model = f"{DEFAULT_MODEL}={card.folder}"
        self._ports = {port: str(free_port()) for port in ("6379", "8000", "9100")}
        self.processes = {}
        self.url = f"http://127.0.0.1:{self._ports['8000']}"
        (folder / "api-image").mkdir()
        (folder / "api-image/sitecustomize.py").write_text(
            f"import sys\nsys.modules.update(dict.fromkeys({modules_missing_from('api')}))\n"
        )

    def start_store(self, container, password=None):
        """Returns a client. The bundled Valkey stands in for the image's."""
        assert container.words[0] == "valkey-server"
        words = [self._folder if word == "/data" else word for word in container.words[1:]]
        port = self._ports["6379"]
        self._start("redis", [bundled_server(), *words, "--bind", "127.0.0.1", "--port", port])
        self.wait_for_log("redis", "Ready to accept")
        client = redis.Redis("127.0.0.1", int(port), password=password, decode_responses=True)
        return self.enter_context(client)

    def start(self, name, container):
        self._start(name, [*TOKENMILL, *map(self._localize, container.words)], container)

    def run_python(self, container, code):
        words = [sys.executable, "-c", self._localize(code)]
        return subprocess.run(words, env=self._variables_of(container), capture_output=True)

    def passes(self, container, probe):
        if isinstance(probe, list):
            assert probe[:2] == ["python", "-c"]
            return self.run_python(container, probe[2]).returncode == 0
        return httpx.get(self._localize(probe), trust_env=False).is_success

    def wait_for_log(self, name, text):
        def is_logged():
            has_exited = self.processes[name].poll() is not None
            log = (self._folder / f"{name}.log").read_text()
            assert not has_exited, log
            return text in log

        wait_for(is_logged, f"{name} to log {text!r}", seconds=240)

    def _start(self, name, words, container=None):
        log_path = self._folder / f"{name}.log"
        self.callback(lambda: print(log_path.read_text()))
        with log_path.open("w") as log:
            variables = container and self._variables_of(container)
            process = subprocess.Popen(words, env=variables, stdout=log, stderr=log)
        self.processes[name] = self.enter_context(process)
        self.callback(process.kill)

    def _variables_of(self, container):
        own = {name: self._localize(text) for name, text in container.variables.items() if text}
        assert own.get("TOKENMILL_MODEL", DEFAULT_MODEL) == DEFAULT_MODEL
        own |= {"TOKENMILL_MODEL": self._model, "TOKENMILL_DATA_DIR": str(self._folder / "data")}
        if container.image == "api":
            own["PYTHONPATH"] = str(self._folder / "api-image")
        return environment(**own)

    def _localize(self, text):
        text = re.sub(r"(?<=[/@])redis(?=:)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"(?<=[:=])(6379|8000|9100)\b", lambda port: self._ports[port[0]], text)
        return text.replace("--device=cuda", "--device=cpu")
