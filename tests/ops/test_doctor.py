import sys

import pytest
from typer.testing import CliRunner

from harness.redis_server import RedisServer
from harness.stand_ins.options import Flaw
from tests.support.servers import add_user
from tests.worker.attached.rig import Server
from tokenmill.errors import StartupError
from tokenmill_ops import doctor
from tokenmill_ops.cli import build_app
from tokenmill_worker.kernels import gpu
from tokenmill_worker.selfcheck.comparison import Comparison

KERNELS = ["attention", "norm", "rope", "silu", "sampler"]


def run(*flags):
    result = CliRunner().invoke(build_app(), ["doctor", *flags], catch_exceptions=False)
    return result.exit_code, result.output.splitlines()


def test_it_reports_the_device_the_store_and_the_kernels(tmp_path):
    with RedisServer(tmp_path, appendonly="no") as server:
        status, lines = run("--device=cpu", f"--redis-url={server.url}")
    verdicts = [["device", "ok"], ["store", "warning"], ["forward", "ok"], ["sampler", "ok"]]
    assert (status, [line.split()[:2] for line in lines]) == (0, verdicts)
    assert "set appendonly yes" in lines[1]


def test_it_goes_on_without_a_store_and_fails_with_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_compare_kernels", lambda _: [Comparison("rope", False, "off")])
    status, lines = run(f"--redis-url=unix://{tmp_path}/absent.sock")
    assert "cannot reach" in lines[1]
    assert (status, lines[2].split()) == (1, ["rope", "FAILED", "off"])


def test_it_fails_with_a_store_that_no_process_would_start_on(server, monkeypatch):
    monkeypatch.setattr(doctor, "_compare_kernels", lambda _: [])
    status, lines = run(f"--redis-url={add_user(server, '~* +@all')}")
    assert (status, lines[1].split()[:2]) == (1, ["store", "FAILED"])
    assert "&tokenmill:*" in lines[1]


def test_it_checks_an_attached_engine(card):
    with Server(card) as server:
        url = server.settings["engine_url"]
        flags = ["--engine=vllm", f"--engine-url={url}", f"--model={card.folder}"]
        status, lines = run(*flags)
        assert status == 0 and "split characters  ok       their ids arrive" in lines
        server.stand_in.flaws.add(Flaw.OTHER_TOKENIZER)
        status, lines = run(*flags)
        assert (status, lines[1].split()[:2]) == (1, ["tokenizer", "FAILED"])


@pytest.mark.slow
def test_every_kernel_compiles_for_both_targets():
    pytest.importorskip("triton")
    status, lines = run("--compile-for", "sm_80,sm_90")
    expected = [[kernel, target, "ok"] for target in ("sm_80", "sm_90") for kernel in KERNELS]
    assert (status, [line.split()[:3] for line in lines]) == (0, expected)


@pytest.mark.slow
def test_a_kernel_that_could_not_launch_is_a_failure(monkeypatch):
    compilation = pytest.importorskip("tokenmill_worker.kernels.gpu.compilation")
    monkeypatch.setitem(compilation.SHARED_KIB, "sm_80", 16)
    status, lines = run("--compile-for=sm_80")
    assert (status, lines[0].split()[:3]) == (1, ["attention", "sm_80", "FAILED"])
    assert "shared memory" in lines[0]


def test_an_unknown_target_is_refused():
    pytest.importorskip("triton")
    with pytest.raises(StartupError, match="unknown target 'sm_9'"):
        run("--compile-for=sm_80,sm_9")


def test_compiling_needs_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{gpu.__name__}.compilation", raising=False)
    monkeypatch.delattr(gpu, "compilation", raising=False)
    with pytest.raises(StartupError, match=r"needs Triton.*tokenmill\[gpu\]"):
        run("--compile-for=sm_80")
