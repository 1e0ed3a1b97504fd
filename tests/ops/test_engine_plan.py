"""What `tokenmill serve` plans for workers that attach to an engine."""

import importlib.metadata
import os
import signal

import pytest

from tokenmill.errors import StartupError
from tokenmill_ops.flags import SettingsError, as_variables, load_settings
from tokenmill_ops.supervisor import main, preflight
from tokenmill_ops.supervisor.parallelism import count_gpus
from tokenmill_ops.supervisor.plan import make_plan, metrics_ports_to_open
from tokenmill_ops.supervisor.settings import ServeSettings

COMMAND = "vllm serve {model} --port {port}"
URL = {"engine_command": None, "engine_url": "http://127.0.0.1:1"}


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    """A stand-in for the driver's tool, beside a torch that has no CUDA."""

    def install(count):
        tool = tmp_path / "nvidia-smi"
        indexes = " ".join(map(str, range(count)))
        tool.write_text(f'#!/bin/sh\n[ "$1" = --query-gpu=index ] && printf "%s\\n" {indexes}\n')
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.13.0+cpu")
    return install


def flags_for(words="", **flags):
    return {"engine": "vllm", "engine_command": f"{COMMAND} {words}", "model": ["a"]} | flags


def plan_for(words="", **flags):
    flags = flags_for(words, **flags)
    return make_plan(load_settings(ServeSettings, flags), as_variables(flags), 8000, None)


def by_worker(planned, variable):
    return [[each.variables.get(variable) for each in pool.services] for pool in planned.pools]


@pytest.mark.parametrize(
    ("engine", "command", "count"),
    [
        ("vllm", "vllm serve tp 2", 1),
        ("vllm", "vllm serve m --tensor-parallel-size 2 --pipeline_parallel_size=3", 6),
        ("vllm", "vllm serve m -tp 2 -pp=2 -dp 3 -pcp 2 -dcp 2 --enable-expert-parallel", 24),
        ("vllm", "vllm serve m --data-parallel-size-local 2 --data-parallel-size 8 -tp 2", 4),
        ("vllm", "vllm serve m -tp 8 --tensor-parallel-size '2'", 2),
        ("vllm", "sh -c 'cd /srv; exec vllm serve m -tp 4'", 4),
        ("vllm", "vllm serve m -tp many -pp 0 -dp", 1),
        ("sglang", "sglang serve --tp 2 --pp-size=2 --data-parallel-size 2", 8),
        ("sglang", "sglang serve --tp-size 8 --attn-dp-size 4 --ep-size 8", 8),
        ("sglang", "sglang serve --tp 8 --dp 8 --enable-dp-attention", 8),
        ("trtllm", "trtllm-serve m --tp_size 2 --pipeline_parallel_size=2 --ep_size 2", 4),
        ("trtllm", "trtllm-serve m --tensor_parallel_size 2 --cp_size 2", 4),
        ("llama.cpp", "llama-server -m m.gguf -np 4", 1),
    ],
)
def test_the_command_says_how_many_gpus_an_engine_takes(engine, command, count):
    assert count_gpus(engine, command) == count


@pytest.mark.parametrize(
    ("num_gpus", "words", "flags", "groups"),
    [
        (2, "", {"workers": "0:4"}, [["0", "1"]]),
        (5, "-tp 2", {"workers": "0:4"}, [["0,1", "2,3"]]),
        (8, "-tp 2", {"workers": "2"}, [["0,1", "2,3"]]),
        (6, "-tp 2", {"workers": "0:4", "model": ["a", "b"]}, [["0,1", "2,3"], ["4,5"]]),
        (4, "-tp 2", {"workers": "0:4", "gpus_per_worker": 3}, [["0,1,2"]]),
        (1, "-tp 2", {"workers": "2", "gpus_per_worker": 0}, [[None, None]]),
        (1, "-tp 2", {"workers": "2", "device": "cpu"}, [[None, None]]),
        (0, "-tp 2", {"workers": "0:2"}, [[None, None]]),
        (1, "", {"workers": "0:2", **URL}, [[None, None]]),
        (1, "-tp 2", {"workers": "0"}, [[]]),
    ],
)
def test_each_engine_has_its_own_gpus_and_no_share_of_cores_or_memory(
    install_gpus, num_gpus, words, flags, groups
):
    install_gpus(num_gpus)
    planned = plan_for(words, **flags)
    assert by_worker(planned, "CUDA_VISIBLE_DEVICES") == groups
    orders = [[group and "PCI_BUS_ID" for group in row] for row in groups]
    assert by_worker(planned, "CUDA_DEVICE_ORDER") == orders
    assert [pool.policy.max_workers for pool in planned.pools] == list(map(len, groups))
    for variable in ("TOKENMILL_THREADS", "TOKENMILL_GPU_MEMORY_UTILIZATION", "GOMP_SPINCOUNT"):
        assert not any(map(any, by_worker(planned, variable)))
    assert not planned.cores and not planned.compiles_kernels


def test_the_operators_own_gpus_keep_their_names_and_their_order(install_gpus, monkeypatch):
    install_gpus(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2, 5,4")
    planned = plan_for("-tp 2", workers="0:4")
    assert by_worker(planned, "CUDA_VISIBLE_DEVICES") == [["7,2", "5,4"]]
    assert by_worker(planned, "CUDA_DEVICE_ORDER") == [[None, None]]


def test_it_says_where_scaling_stops_and_opens_no_port_beyond(install_gpus, caplog):
    install_gpus(5)
    plan_for("-tp 2", workers="0:2")
    assert not caplog.records
    flags = {"workers": "0:4", "metrics_port": 9100}
    plan_for("-tp 2", **flags)
    assert metrics_ports_to_open(ServeSettings(**flags_for("-tp 2", **flags))) == [9100, 9101]
    assert caplog.messages == [
        "--workers 0:4 stops at 2 for a, because there are only 5 GPUs "
        "and each engine takes 2 of its own"
    ]


@pytest.mark.parametrize(
    ("words", "flags", "said"),
    [
        ("-tp 4", {"workers": "0:2"}, "engine needs 4 GPUs, but there are only 3 GPUs"),
        ("", {"workers": "4:8"}, "4 workers need 4 GPUs, 1 for each engine, but there are only 3"),
        ("-tp 2", {"workers": "0:1", "model": ["a", "b"]}, "2 workers need 4 GPUs"),
    ],
)
def test_too_few_gpus_are_refused(install_gpus, words, flags, said):
    install_gpus(3)
    with pytest.raises(StartupError, match=said):
        plan_for(words, **flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"model": ["a", "b"], **URL}, "one --engine-url cannot serve several models"),
        ({"model": ["a", "b"], "engine_command": "vllm serve a --port {port}"}, "have {model}"),
        ({"gpus_per_worker": 2, **URL}, "--gpus-per-worker is for engines that --engine-command"),
        ({"engine_command": None}, "needs one of --engine-url and --engine-command"),
        ({"engine": "builtin", "workers": "0"}, "need --engine"),
        ({"quantize": "int8"}, "--quantize is for the built-in engine"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, said):
    with pytest.raises(SettingsError, match=said):
        load_settings(ServeSettings, flags_for(**flags))


def test_a_fleet_whose_workers_run_elsewhere_needs_only_the_engines_name():
    planned = plan_for(engine_command=None, workers="0")
    assert [each.variables["TOKENMILL_ENGINE"] for each in planned.services] == ["vllm", "vllm"]


def test_only_workers_get_the_key_and_the_command(install_gpus, monkeypatch):
    install_gpus(0)
    monkeypatch.setenv("TOKENMILL_ENGINE_API_KEY", "secret-of-the-variable")
    planned = plan_for("--api-key secret", engine_api_key="secret")
    [worker] = planned.pools[0].services
    assert worker.variables["TOKENMILL_ENGINE_API_KEY"] == "secret"
    assert worker.variables["TOKENMILL_ENGINE_COMMAND"].startswith(COMMAND)
    assert "secret" not in " ".join(worker.command)
    for service in planned.services:
        seen = {**os.environ, **service.variables}
        assert seen["TOKENMILL_ENGINE"] == "vllm"
        assert not seen["TOKENMILL_ENGINE_API_KEY"] and not seen["TOKENMILL_ENGINE_COMMAND"]
        assert "secret" not in " ".join(service.command)


@pytest.mark.parametrize(("flags", "downloads"), [({}, ["a"]), ({"engine": "vllm", **URL}, [])])
def test_weights_are_downloaded_only_for_the_built_in_engine(
    monkeypatch, tmp_path, card, flags, downloads
):
    async def run_fleet(plan, on_ready):
        pass

    asked = []
    monkeypatch.setattr(preflight, "download_weights", asked.append)
    monkeypatch.setattr(preflight, "pin_models", list)
    monkeypatch.setattr(preflight, "read_model", lambda *_, **__: card)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(main, "configure_logging", lambda *_: None)
    monkeypatch.setattr(main, "check_store", lambda _: None)
    monkeypatch.setattr(main, "run_fleet", run_fleet)
    monkeypatch.setenv("TOKENMILL_DATA_DIR", str(tmp_path))
    main.run(ServeSettings(model=["a"], port=0, redis_url="redis://unused", **flags), {})
    assert asked == downloads
