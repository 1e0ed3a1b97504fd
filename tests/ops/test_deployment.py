"""What the Dockerfile, the Compose file and the manifests tell the program to do."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import openai
import pytest

from harness.waiting import (
    PATIENCE_SECONDS,
    wait_for,
    wait_for_equal,
)
from tests.ops.deployment import (
    DOCKERFILE,
    ROOT,
    SECRETS,
    TARGETS,
    Container,
    compose_containers,
    kubernetes_containers,
    manifests_of,
)
from tests.ops.rehearsal import Rehearsal, distributions_in
from tokenmill.broker.store import check_store
from tokenmill.jobs import Lane
from tokenmill.settings import DEFAULT_MODEL
from tokenmill_ops.cli import COMMANDS
from tokenmill_ops.flags import flag_for, settings_class_of, variable_for

CHAT = {
    "model": DEFAULT_MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 10,
    "temperature": 0,
}


def image_containers():
    return {
        target: Container(
            target,
            json.loads(stage.rpartition("CMD ")[2]),
            dict(re.findall(r"(TOKENMILL_\w+)=(\S+)", stage)),
            [],
        )
        for target, stage in TARGETS.items()
    }


def vllm_pod_containers():
    return kubernetes_containers(vllm=True)


@pytest.mark.parametrize(
    "read", [image_containers, compose_containers, kubernetes_containers, vllm_pod_containers]
)
def test_every_target_flag_and_variable_exists(read):
    containers = [each for each in read().values() if "/" not in each.image]
    assert len(containers) >= 3
    for container in containers:
        assert container.image in TARGETS
        known = set(map(variable_for, container.settings.model_dump()))
        assert {name for name in container.variables if name.startswith("TOKENMILL_")} <= known


def test_the_page_names_only_settings_that_exist():
    fields = {name for command in COMMANDS for name in settings_class_of(command).model_fields}
    page = (ROOT / "docs/deployment.md").read_text()
    named = set(re.findall(r"TOKENMILL_\w+|(?<=`)--[a-z-]+", page))
    assert named and named <= {spell(name) for name in fields for spell in (flag_for, variable_for)}


def test_no_image_runs_as_root():
    assert all(re.search(r"^USER [1-9]\d*:", stage, re.M) for stage in TARGETS.values())


def test_each_image_has_the_tensor_libraries_that_it_needs_and_no_others():
    heavy = {"torch", "numba", "triton", "transformers"}
    assert not heavy & distributions_in("api")
    for_sidecars = {"aiohttp", "llguidance", "numpy", "prometheus-client", "uvloop"}
    assert for_sidecars <= distributions_in("api")
    assert {"torch", "numba", "transformers"} <= distributions_in("worker")
    assert {"torch", "numba", "transformers"} <= distributions_in("gpu-worker")
    assert "triton" in distributions_in("gpu-worker") or sys.platform != "linux"


def test_the_build_context_is_enough_for_the_lists_and_the_wheel(tmp_path):
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    for target, stage in TARGETS.items():
        [path] = re.findall(rf"python ops/requirements.py {target} > (\S+)", DOCKERFILE)
        assert f"--requirement {path} --constraint" in stage
        words = [sys.executable, "-S", "ops/requirements.py", target]
        assert b"\nredis" in subprocess.check_output(words, cwd=tmp_path)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert "tokenmill/broker/lua/submit.lua" in wheel.namelist()


@pytest.fixture
def rehearsal(tmp_path, card):
    with Rehearsal(tmp_path, card) as rehearsal:
        yield rehearsal


def connect(rehearsal, key):
    return openai.OpenAI(base_url=f"{rehearsal.url}/v1", api_key=key, timeout=PATIENCE_SECONDS)


def start_batch(client):
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    file = client.files.create(file=("rows.jsonl", json.dumps(row).encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=row["url"], completion_window="24h"
    )


def check_replies(client, batch):
    assert "Paris" in client.chat.completions.create(**CHAT).choices[0].message.content
    output = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id, "the batch")
    assert "Paris" in client.files.content(output).text


def check_probes_and_stop(rehearsal, containers):
    names = ("api", "chores", "worker")
    for container in map(containers.get, names):
        assert all(rehearsal.passes(container, probe) for probe in container.probes)
    for name in names:
        rehearsal.processes[name].terminate()
    assert [rehearsal.processes[name].wait(PATIENCE_SECONDS) for name in names] == [0, 0, 0]


def test_the_compose_services_answer_and_the_front_end_needs_no_torch(rehearsal, caplog):
    containers = compose_containers()
    store = rehearsal.start_store(containers["redis"])
    check_store("redis://{host}:{port}".format(**store.get_connection_kwargs()))
    assert not caplog.text
    for name in ("worker", "api", "chores"):
        rehearsal.start(name, containers[name])
    assert b"ModuleNotFoundError" in rehearsal.run_python(containers["api"], "import torch").stderr
    rehearsal.wait_for_log("api", "listening")
    rehearsal.wait_for_log("worker", "is ready")
    with connect(rehearsal, "none") as client:
        check_replies(client, start_batch(client))
    check_probes_and_stop(rehearsal, containers)


@pytest.mark.slow
def test_the_pods_answer_and_kedas_streams_fill_with_no_worker_and_then_empty(rehearsal, caplog):
    containers = kubernetes_containers()
    store = rehearsal.start_store(containers["redis"], SECRETS["redis-password"])
    check_store("redis://:{password}@{host}:{port}".format(**store.get_connection_kwargs()))
    assert not caplog.text
    triggers = manifests_of("ScaledObject")["worker"]["spec"]["triggers"]

    def lengths():
        return [store.xlen(trigger["metadata"]["stream"]) for trigger in triggers]

    for name in ("api", "chores"):
        rehearsal.start(name, containers[name])
    rehearsal.wait_for_log("api", "listening")
    with connect(rehearsal, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.list()
    with connect(rehearsal, SECRETS["api-keys"].partition(":")[2]) as client:
        batch = start_batch(client)
        client.responses.create(
            model=DEFAULT_MODEL, input="Hi", max_output_tokens=16, background=True
        )
        with client.chat.completions.create(**CHAT, stream=True) as stream:
            wait_for_equal(lengths, [1] * len(Lane), "a job in each lane")
            rehearsal.start("worker", containers["worker"])
            rehearsal.wait_for_log("worker", "is ready")
            assert list(stream)[-1].choices[0].finish_reason
        check_replies(client, batch)
    wait_for_equal(lengths, [0] * len(Lane), "the lanes to empty")
    check_probes_and_stop(rehearsal, containers)


def test_an_open_metrics_port_does_not_pass_for_a_loaded_model(rehearsal):
    [pod] = manifests_of("Deployment")["worker"]["spec"]["template"]["spec"]["containers"]
    probe = pod["startupProbe"]["exec"]["command"][-1]
    loading = (
        "from tokenmill_worker.telemetry.metrics import serve_metrics; serve_metrics(port=9100)"
    )
    result = rehearsal.run_python(kubernetes_containers()["worker"], f"{loading}\n{probe}")
    assert (result.returncode, result.stderr) == (1, b"")
