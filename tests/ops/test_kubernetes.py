import re

import kubernetes_validate
import pytest
import yaml

from harness.fleet import Fleet
from tests.ops.deployment import (
    ROOT,
    SECRETS,
    kubernetes_containers,
    manifests_of,
    pod_templates,
    read_manifests,
)
from tokenmill import __version__
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.catalog import pool_for
from tokenmill.jobs import Lane
from tokenmill_ops.supervisor.child import GRACE_SECONDS

OLDEST_KUBERNETES = "1.31"


def validate(manifest):
    kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)


def test_every_object_fits_its_schema():
    changed = [each for each in read_manifests(True) if each not in read_manifests(False)]
    for manifest in read_manifests(False) + changed:
        if not manifest["apiVersion"].startswith("keda.sh/"):
            validate(manifest)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(manifests_of("Deployment")["api"] | {"spek": {}})


def test_chores_sort_results_on_the_nodes_disk():
    pod = pod_templates()["chores"]["spec"]
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    assert {"name": mounts["/tmp"], "emptyDir": {}} in pod["volumes"]


def test_every_selector_finds_the_pods_of_its_own_name():
    pods = {name: pod["metadata"]["labels"] for name, pod in pod_templates().items()}
    for kind in ("Service", "PodDisruptionBudget", "Deployment", "StatefulSet"):
        for name, manifest in manifests_of(kind).items():
            selector = manifest["spec"]["selector"]
            wanted = selector.get("matchLabels", selector).items()
            assert [pod for pod, labels in pods.items() if wanted <= labels.items()] == [name]


@pytest.mark.parametrize("vllm", [False, True])
def test_every_pod_meets_the_restricted_standard(vllm):
    contexts = [
        pod["spec"]["securityContext"] | container["securityContext"]
        for pod in pod_templates(vllm).values()
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    ]
    for context in contexts:
        assert context["runAsNonRoot"] and context["runAsUser"] > 0
        assert context["allowPrivilegeEscalation"] is False
        assert context["capabilities"] == {"drop": ["ALL"]}
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}


def test_caches_and_files_are_on_claims_that_many_nodes_can_mount():
    claims = manifests_of("PersistentVolumeClaim")
    assert all(claim["spec"]["accessModes"] == ["ReadWriteMany"] for claim in claims.values())

    def claim_at(name, path):
        spec = pod_templates()[name]["spec"]
        [mount] = (m for m in spec["containers"][0]["volumeMounts"] if m["mountPath"] == path)
        [volume] = (volume for volume in spec["volumes"] if volume["name"] == mount["name"])
        return claims[volume["persistentVolumeClaim"]["claimName"]]

    assert claim_at("api", "/data") is claim_at("chores", "/data")
    assert claim_at("api", "/cache") is claim_at("chores", "/cache") is claim_at("worker", "/cache")


def test_the_job_gives_every_shared_claim_to_the_pods_user():
    job = yaml.safe_load((ROOT / "ops/kubernetes/chown-volumes.yaml").read_text())
    validate(job)
    assert job["metadata"]["namespace"] in manifests_of("Namespace")
    spec = job["spec"]["template"]["spec"]
    [container] = spec["containers"]
    assert container["image"] == kubernetes_containers()["redis"].image
    _, owner, *paths = container["command"]
    context = pod_templates()["worker"]["spec"]["securityContext"]
    assert owner == "{runAsUser}:{runAsGroup}".format(**context)
    volumes = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    claims = {each["name"]: each["persistentVolumeClaim"]["claimName"] for each in spec["volumes"]}
    assert {claims[volumes[path]] for path in paths} == set(manifests_of("PersistentVolumeClaim"))


def test_no_secret_is_committed_and_the_docs_say_how_to_make_it():
    assert not manifests_of("Secret")
    page = (ROOT / "docs/deployment.md").read_text()
    assert all(f"--from-literal={key}=" in page for key in SECRETS)


@pytest.mark.parametrize("vllm", [False, True])
def test_the_images_are_of_this_release(vllm):
    for deployment in manifests_of("Deployment", vllm=vllm).values():
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        assert container["image"].endswith(f":{__version__}")


def test_a_front_end_has_time_to_drain():
    spec = pod_templates()["api"]["spec"]
    _, pause = spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    drain = kubernetes_containers()["api"].settings.drain_seconds
    assert int(pause) + drain < spec["terminationGracePeriodSeconds"]


def test_a_worker_has_time_to_finish():
    finish = kubernetes_containers()["worker"].settings.finish_seconds
    grace = pod_templates()["worker"]["spec"]["terminationGracePeriodSeconds"]
    assert grace == finish + GRACE_SECONDS


def test_a_new_worker_has_joined_before_an_old_one_is_stopped():
    spec = manifests_of("Deployment")["worker"]["spec"]
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert spec["minReadySeconds"] > 0


def test_keda_reads_the_length_of_every_lane_of_the_model():
    spec = manifests_of("ScaledObject")["worker"]["spec"]
    assert spec["minReplicaCount"] == 0
    assert "replicas" not in manifests_of("Deployment")[spec["scaleTargetRef"]["name"]]["spec"]
    pool = pool_for(kubernetes_containers()["worker"].variables["TOKENMILL_MODEL"])
    streams = {trigger["name"]: trigger["metadata"]["stream"] for trigger in spec["triggers"]}
    assert streams == {lane: pool_key(pool, Kind.QUEUE, lane) for lane in Lane}
    assert set(spec["advanced"]["scalingModifiers"]["formula"].split(" + ")) == set(streams)
    for trigger in spec["triggers"]:
        # With a consumerGroup KEDA would count claimed jobs, of which a sleeping fleet has none.
        assert trigger["metadata"].keys() == {"address", "stream", "streamLength"}


def test_keda_can_reach_the_store_from_its_own_namespace():
    service = manifests_of("Service")["redis"]
    address = "{name}.{namespace}.svc:{port}".format(
        **service["metadata"], port=service["spec"]["ports"][0]["port"]
    )
    [variable] = pod_templates()["redis"]["spec"]["containers"][0]["env"]
    password = {"parameter": "password", **variable["valueFrom"]["secretKeyRef"]}
    for trigger in manifests_of("ScaledObject")["worker"]["spec"]["triggers"]:
        assert trigger["metadata"]["address"] == address
        login = manifests_of("TriggerAuthentication")[trigger["authenticationRef"]["name"]]
        assert login["spec"]["secretTargetRef"] == [password]


def test_with_shards_keda_reads_each_lanes_sum_from_the_front_ends(tmp_path, card):
    spec = manifests_of("ScaledObject")["worker"]["spec"]
    patch = yaml.safe_load((ROOT / "ops/kubernetes/shards/autoscaling.yaml").read_text())
    triggers = {each["name"]: each["metadata"] for each in patch["spec"]["triggers"]}
    assert set(spec["advanced"]["scalingModifiers"]["formula"].split(" + ")) == set(triggers)
    service = manifests_of("Service")["api"]
    origin = "http://{name}.{namespace}.svc:".format(**service["metadata"])
    with Fleet(tmp_path, card) as fleet:
        fleet.start_api(shards=3)
        for _ in range(5):
            fleet.submit({"prompt": "On"})
        metrics = fleet.http.get("/metrics").text
    for lane, trigger in triggers.items():
        assert trigger["url"] == f"{origin}{service['spec']['ports'][0]['port']}/metrics"
        selector = re.escape(trigger["valueLocation"].removesuffix("}"))
        [value] = re.findall(rf"^{selector}.*}} (.*)$", metrics, re.M)
        assert float(value) == (5 if lane == "background" else 0)
