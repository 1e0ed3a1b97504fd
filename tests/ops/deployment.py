"""The Compose file and the manifests as their own tools read them, reduced to containers."""

import json
import os
import re
import runpy
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import typer
import yaml

from tokenmill_ops.cli import COMMANDS, build_app
from tokenmill_ops.flags import load_settings, settings_class_of

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "ops/Dockerfile").read_text()
TARGETS = dict(re.findall(r"^FROM base AS (\S+)\n(.*?^CMD .*?$)", DOCKERFILE, re.M | re.S))
SECRETS = {"redis-password": "0123abcd", "api-keys": "team:sk-0123"}
"""What the docs have a user put in the Secret."""

requirements_for = runpy.run_path(str(ROOT / "ops/requirements.py"))["requirements_for"]


@dataclass
class Container:
    image: str
    """A target of the Dockerfile, or another's image."""
    words: list[str]
    variables: dict[str, str | None]
    """None is a variable that is passed on if the user sets it."""
    probes: list[list[str] | str]
    """Commands, and URLs to get."""

    @property
    def settings_class(self):
        return settings_class_of(next(c for c in COMMANDS if c.__name__ == self.words[0]))

    @property
    def settings(self):
        """What the program makes of the flags. Raises for one that it does not have."""
        command = typer.main.get_command(build_app()).commands[self.words[0]]
        flags = command.make_context(self.words[0], self.words[1:]).params
        return load_settings(self.settings_class, flags)


def find_tool(*candidates, trial):
    """The first of these commands that is installed, and so succeeds with the words `trial`."""
    for words in (candidate.split() for candidate in candidates):
        is_on_path = shutil.which(words[0])
        if is_on_path and not subprocess.run(words + trial, capture_output=True).returncode:
            return words
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"needs {' or '.join(candidates)}, which .ci/run installs")


@cache
def read_compose(**variables):
    """With every profile, and with none of the user's own variables."""
    tool = find_tool("docker compose", "docker-compose", trial=["version"])
    words = [*tool, "--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    variables |= {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    result = subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def compose_containers(**variables):
    return {
        name: Container(
            service.get("image") or service["build"]["target"],
            # `config` prints a dollar sign as it has to be written: twice.
            [word.replace("$$", "$") for word in service.get("entrypoint") or []]
            + (service.get("command") or []),
            service.get("environment", {}),
            [test[1:]] if (test := service.get("healthcheck", {}).get("test")) else [],
        )
        for name, service in read_compose(**variables)["services"].items()
    }


@cache
def read_manifests(vllm):
    """`vllm` makes the change to kustomization.yaml that the docs describe."""
    tool = find_tool("kubectl kustomize", trial=["--help"])
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "ops/kubernetes", folder, dirs_exist_ok=True)
        if vllm:
            path = Path(folder, "kustomization.yaml")
            path.write_text(path.read_text().replace("# components:", "components:"))
        return list(yaml.safe_load_all(subprocess.check_output([*tool, folder])))


def manifests_of(*kinds, vllm=False):
    manifests = read_manifests(vllm)
    return {each["metadata"]["name"]: each for each in manifests if each["kind"] in kinds}


def pod_templates(vllm=False):
    workloads = manifests_of("Deployment", "StatefulSet", vllm=vllm)
    return {name: workload["spec"]["template"] for name, workload in workloads.items()}


def kubernetes_containers(vllm=False):
    """A pod's own container goes by the pod's name."""
    containers, specs = {}, {}
    for name, pod in pod_templates(vllm).items():
        [specs[name]] = pod["spec"]["containers"]
        specs |= {each["name"]: each for each in pod["spec"].get("initContainers", [])}
    for name, spec in specs.items():
        variables = _variables_of(spec)
        containers[name] = Container(
            re.sub(r"^tokenmill-(.*):.*", r"\1", spec["image"]),
            [_expand(word, variables) for word in spec.get("command", []) + spec.get("args", [])],
            variables,
            list(_probes_of(spec)),
        )
    return containers


def _variables_of(spec):
    variables = {}
    for source in spec.get("envFrom", []):
        variables |= manifests_of("ConfigMap")[source["configMapRef"]["name"]]["data"]
    for entry in spec["env"]:
        if "value" in entry:
            variables[entry["name"]] = _expand(entry["value"], variables)
        elif key := entry["valueFrom"].get("configMapKeyRef"):
            variables[entry["name"]] = manifests_of("ConfigMap")[key["name"]]["data"][key["key"]]
        else:
            secret = entry["valueFrom"]["secretKeyRef"]
            variables[entry["name"]] = None if secret.get("optional") else SECRETS[secret["key"]]
    return variables


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


def _probes_of(spec):
    ports = {port["name"]: port["containerPort"] for port in spec.get("ports", [])}
    for probe in (value for name, value in spec.items() if name.endswith("Probe")):
        if "exec" in probe:
            yield probe["exec"]["command"]
        elif "httpGet" in probe:
            yield f"http://127.0.0.1:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
