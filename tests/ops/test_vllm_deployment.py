"""vLLM and its worker, in the Compose file and in the manifests."""

import dataclasses
import os
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.ops.deployment import (
    DOCKERFILE,
    ROOT,
    compose_containers,
    kubernetes_containers,
    manifests_of,
    pod_templates,
    read_compose,
    read_manifests,
)
from tests.ops.rehearsal import Rehearsal
from tests.worker.attached.rig import Server
from tokenmill.settings import DEFAULT_MODEL


@pytest.fixture(params=["compose", "kubernetes"])
def pair(request):
    """vLLM and its worker."""
    if request.param == "compose":
        return compose_containers()["vllm"], compose_containers()["vllm-worker"]
    containers = kubernetes_containers(vllm=True)
    return containers["vllm"], containers["worker"]


@pytest.fixture
def start(tmp_path):
    """Runs a container's command, and returns the words that `vllm` gets."""
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)

    def run(container, **variables):
        own = {name: value for name, value in container.variables.items() if value}
        own |= {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", **variables}
        return subprocess.check_output(container.words, env=own, text=True).splitlines()

    return run


def flags_in(words):
    return dict(word.partition("=")[::2] for word in words if word.startswith("--"))


def pod():
    return pod_templates(vllm=True)["worker"]["spec"]


def test_the_worker_has_no_torch_and_agrees_with_its_engine(pair, start):
    engine, worker = pair
    words, settings = start(engine), worker.settings
    flags = flags_in(words)
    assert (worker.image, settings.engine) == ("api", "vllm")
    assert words[:2] == ["serve", DEFAULT_MODEL]
    assert "--enable-prompt-tokens-details" in flags
    assert int(flags["--port"]) == urlsplit(settings.engine_url).port
    max_batch = settings.max_batch or worker.variables["TOKENMILL_MAX_BATCH"]
    assert flags["--max-num-seqs"] == str(max_batch)
    assert engine.probes
    assert all(f"//127.0.0.1:{flags['--port']}/health" in probe[-1] for probe in engine.probes)


@pytest.mark.parametrize(
    ("model", "source", "revision"),
    [("house=a/b@refs/pr/1", "a/b", "refs/pr/1"), ("house=/my models/b", "/my models/b", None)],
)
def test_vllm_gets_the_models_source_and_revision(pair, start, model, source, revision):
    words = start(pair[0], TOKENMILL_MODEL=model)
    assert (words[1], flags_in(words).get("--revision")) == (source, revision)


def test_both_files_and_the_page_pin_the_same_release():
    image = compose_containers()["vllm"].image
    assert image == kubernetes_containers(vllm=True)["vllm"].image
    assert f"`{image}`" in (ROOT / "docs/deployment.md").read_text()


def test_compose_gives_each_setting_to_the_side_that_takes_it(start):
    containers = compose_containers(
        TOKENMILL_ENGINE="vllm",
        TOKENMILL_ENGINE_API_KEY="secret",
        TOKENMILL_MAX_BATCH="64",
        TOKENMILL_MAX_MODEL_LEN="4096",
        TOKENMILL_QUANTIZE="int8",
        VLLM_ARGS="--kv-cache-dtype fp8",
    )

    def holders(value):
        return {name for name, each in containers.items() if value in each.variables.values()}

    assert holders("vllm") == {"api", "chores"}
    assert holders("secret") == {"vllm", "vllm-worker"}
    assert "vllm-worker" in (holders("64") & holders("4096")) - holders("int8")
    wanted = ["--max-num-seqs=64", "--max-model-len=4096", "--kv-cache-dtype", "fp8"]
    assert start(containers["vllm"])[-4:] == wanted


def test_in_compose_vllm_has_the_gpu_and_outlives_the_only_service_that_reaches_it():
    services = read_compose()["services"]
    engine, worker = services["vllm"], services["vllm-worker"]
    [network] = engine["networks"]
    neighbours = {name for name, each in services.items() if network in each["networks"]}
    assert neighbours == {"vllm", "vllm-worker"} and "ports" not in engine
    assert urlsplit(compose_containers()["vllm-worker"].settings.engine_url).hostname == "vllm"
    assert worker["depends_on"].keys() == {"redis", "vllm"}
    assert engine["deploy"] == services["gpu-worker"]["deploy"] and "deploy" not in worker
    assert int(engine["shm_size"]) >= 2**30


def test_the_component_keeps_the_scaling_the_probes_and_the_metrics():
    changed = [each for each in read_manifests(True) if each not in read_manifests(False)]
    assert {each["kind"] for each in changed} == {"Deployment"}
    assert "replicas" not in manifests_of("Deployment", vllm=True)["worker"]["spec"]
    old, new = pod_templates()["worker"], pod_templates(vllm=True)["worker"]
    assert new["metadata"] == old["metadata"]
    for key in ("terminationGracePeriodSeconds", "tolerations"):
        assert new["spec"][key] == old["spec"][key]
    containers = kubernetes_containers(vllm=True)
    assert containers["worker"].probes == kubernetes_containers()["worker"].probes
    port = new["metadata"]["annotations"]["prometheus.io/port"]
    assert containers["worker"].settings.metrics_port == int(port)
    assert {containers[name].variables["TOKENMILL_ENGINE"] for name in ("api", "chores")} == {
        "vllm"
    }


def test_in_a_pod_vllm_has_the_gpu_and_outlives_the_worker(start):
    [engine], [worker] = pod()["initContainers"], pod()["containers"]
    flags = flags_in(start(kubernetes_containers(vllm=True)["vllm"]))
    assert engine["restartPolicy"] == "Always"
    assert engine["resources"]["limits"]["nvidia.com/gpu"] == int(flags["--tensor-parallel-size"])
    assert "nvidia.com/gpu" not in worker["resources"]["limits"]
    assert flags["--host"] == "127.0.0.1"
    assert "exec" in engine["startupProbe"]
    assert "/health_generate" in engine["livenessProbe"]["exec"]["command"][-1]


def test_in_a_pod_vllm_has_shared_memory_and_the_cache_and_not_the_stores_password():
    [engine] = pod()["initContainers"]
    volumes = {volume["name"]: volume for volume in pod()["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in engine["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert mounted["/cache"]["persistentVolumeClaim"] == {"claimName": "cache"}
    variables = kubernetes_containers(vllm=True)["vllm"].variables
    assert variables.keys() == {"TOKENMILL_MODEL", "HF_TOKEN", "HF_HOME", "HOME", "USER"}
    assert all(variables[name].startswith("/cache") for name in ("HOME", "HF_HOME"))
    assert f"HF_HOME={variables['HF_HOME']} " in DOCKERFILE


def test_the_worker_joins_with_only_the_packages_of_its_image(tmp_path, card):
    containers = compose_containers()
    worker = containers["vllm-worker"]
    with Server(card) as engine, Rehearsal(tmp_path, card) as rehearsal:
        url = f"--engine-url={engine.settings['engine_url']}"
        rehearsal.start_store(containers["redis"])
        rehearsal.start("worker", dataclasses.replace(worker, words=[*worker.words, url]))
        rehearsal.wait_for_log("worker", "is ready")
        probes = kubernetes_containers(vllm=True)["worker"].probes
        assert probes and all(rehearsal.passes(worker, probe) for probe in probes)
