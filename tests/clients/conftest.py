"""The libraries have an environment of their own, and meet tokenmill only over loopback."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# The libraries read these as they are imported.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it would load a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "none",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
USUAL_ENVIRONMENT = pytest.StashKey()
OTHER_HOSTS = pytest.StashKey()


def pytest_configure(config):
    config.stash[USUAL_ENVIRONMENT] = dict(os.environ)
    other_hosts = config.stash[OTHER_HOSTS] = []
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            other_hosts.append(host)
            raise socket.gaierror(f"these tests stay on loopback, and {host!r} is not")
        return resolve(host, *arguments, **options)

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(socket, "getaddrinfo", resolve_loopback)
    for name, value in OFFLINE.items():
        patch.setenv(name, value)


@pytest.fixture(autouse=True)
def no_other_host(pytestconfig):
    """Telemetry swallows its own errors, so a refused look-up would go unseen."""
    yield
    assert pytestconfig.stash[OTHER_HOSTS] == []


@pytest.fixture(scope="session")
def places(pytestconfig, tmp_path_factory):
    python = os.environ.get("FLEET_PYTHON", ROOT / ".venv/bin/python")
    with subprocess.Popen(
        [python, "-m", "tests.clients.fleets", tmp_path_factory.mktemp("fleets")],
        cwd=ROOT,
        env=pytestconfig.stash[USUAL_ENVIRONMENT],  # it may have to download the model
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as fleets:
        line = fleets.stdout.readline()
        assert line.startswith(b"{"), f"the fleets did not start: {line + fleets.communicate()[0]}"
        yield json.loads(line)
        print(fleets.communicate()[0].decode())


@pytest.fixture(scope="session")
def real(places):
    """The base URL of a fleet on the real model."""
    return f"{places['real']}/v1"


@pytest.fixture(scope="session")
def scripted(places):
    """The same on the scripted model, since the real one is too small to choose a call."""
    return f"{places['scripted']}/v1"
