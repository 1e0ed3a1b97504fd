import re
from pathlib import Path

import pytest
import yaml

from tests.ops.deployment import ROOT, compose_containers, read_compose
from tokenmill_ops.supervisor.child import GRACE_SECONDS


def services(**variables):
    return read_compose(**variables)["services"]


def mounts_of(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def seconds_in(duration):
    """Compose prints 330s as 5m30s."""
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))


def test_profiles_hold_all_that_a_laptop_does_not_need():
    assert {name: service.get("profiles") for name, service in services().items()} == {
        **dict.fromkeys(["redis", "api", "chores", "worker"]),
        "gpu-worker": ["gpu"],
        "vllm": ["vllm"],
        "vllm-worker": ["vllm"],
        "prometheus": ["monitoring"],
        "grafana": ["monitoring"],
    }


def test_by_default_only_loopback_is_published_and_the_store_is_private():
    ports = [port for service in services().values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    store = services()["redis"]
    assert "ports" not in store
    assert all(read_compose()["networks"][name].get("internal") for name in store["networks"])


def test_publishing_elsewhere_makes_the_front_end_insist_on_keys():
    assert compose_containers()["api"].settings.allow_anonymous
    assert services(API_ADDRESS="0.0.0.0")["api"]["ports"][0]["host_ip"] == "0.0.0.0"
    assert not compose_containers(API_ADDRESS="0.0.0.0")["api"].settings.allow_anonymous


def test_settings_reach_the_services_that_need_them_and_no_others():
    keys = {"TOKENMILL_API_KEYS": "team:key", "TOKENMILL_ADMIN_KEYS": "root-key"}
    containers = compose_containers(TOKENMILL_MODEL="a/b", **keys)

    def holders(value):
        return {name for name, each in containers.items() if value in each.variables.values()}

    assert holders("a/b") == {"api", "chores", "worker", "gpu-worker", "vllm", "vllm-worker"}
    assert holders("team:key") == holders("root-key") == {"api"}


@pytest.mark.parametrize("name", ["worker", "gpu-worker"])
def test_nothing_keeps_workers_from_scaling(name):
    assert not {"ports", "container_name"} & services()[name].keys()


@pytest.mark.parametrize("name", ["worker", "gpu-worker", "vllm-worker"])
def test_a_worker_has_time_to_finish(name):
    finish = compose_containers()[name].settings.finish_seconds
    assert seconds_in(services()[name]["stop_grace_period"]) == finish + GRACE_SECONDS


def test_the_front_end_and_the_chores_share_their_files():
    assert mounts_of(services()["api"])["/data"] == mounts_of(services()["chores"])["/data"]


def test_chores_sort_results_on_a_volume_and_not_in_memory():
    chores = services()["chores"]
    assert not chores.get("tmpfs") and "TMPDIR" not in chores["environment"]
    assert "driver_opts" not in read_compose()["volumes"][mounts_of(chores)["/tmp"]]


def test_every_mounted_path_exists():
    volumes = (volume for service in services().values() for volume in service["volumes"])
    paths = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert paths and [path for path in paths if not path.exists()] == []


def test_prometheus_finds_its_rules_and_its_targets():
    config = yaml.safe_load((ROOT / "ops/monitoring/prometheus.yml").read_text())
    for name in config["rule_files"]:
        assert str(Path("/etc/prometheus", name)) in mounts_of(services()["prometheus"])
    targets = set()
    for job in config["scrape_configs"]:
        targets.update(*(each["targets"] for each in job.get("static_configs", [])))
        for each in job.get("dns_sd_configs", []):
            targets.update(f"{name}:{each['port']}" for name in each["names"])
    containers = compose_containers()
    assert targets >= {
        f"api:{containers['api'].settings.port}",
        f"worker:{containers['worker'].settings.metrics_port}",
    }
    for name in ("gpu-worker", "vllm-worker"):
        [alias] = services()[name]["networks"]["default"]["aliases"]
        assert f"{alias}:{containers[name].settings.metrics_port}" in targets


def test_grafana_finds_its_dashboards():
    [path] = (ROOT / "ops/monitoring/grafana/provisioning/dashboards").iterdir()
    [provider] = yaml.safe_load(path.read_text())["providers"]
    assert any(Path(mounts_of(services()["grafana"])[provider["options"]["path"]]).glob("*.json"))
