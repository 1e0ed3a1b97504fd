"""The check at start, and the benchmark behind it."""

import numpy as np
import torch

from benchmarks.gpu.__main__ import model_lines
from benchmarks.gpu.meter import Meter
from benchmarks.gpu.sampler import sampler_lines
from tests.worker.gpu.on_device.shapes import TINY, architecture_of
from tokenmill_worker.kernels.gpu import forward, rowwise
from tokenmill_worker.kernels.gpu.attention import Attention
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.loading.gpu import GpuLoader, Limits
from tokenmill_worker.model import runner as runner_module
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch, random_decoder
from tokenmill_worker.selfcheck.forward import Probe


def load(device, dtype):
    architecture = architecture_of()
    loader = GpuLoader(architecture, device, dtype, Limits(1, 2, 64, cache_tokens=64))
    runner = loader.load(lambda kernels: random_decoder(architecture, kernels, device))
    twins = TorchKernels(architecture.geometry, device, dtype)
    twin = Runner(random_decoder(architecture, twins, device), twins, 4)
    for run in (range(3), range(3, 4)):
        batch = made_up_batch([run], np.array([[2]], np.int32), 301)
        torch.testing.assert_close(runner.forward(batch), twin.forward(batch), rtol=0, atol=0.15)
    return loader.fallbacks, runner


def refuse(*_):
    raise RuntimeError("ptxas died")


def test_a_wrong_kernel_and_one_that_does_not_compile_give_way(device, dtype, monkeypatch, caplog):
    attend = Attention.__call__
    monkeypatch.setattr(Attention, "__call__", lambda *given: attend(*given[:4], None))
    monkeypatch.setattr(rowwise, "silu_multiply", refuse)
    fallbacks, runner = load(device, dtype)
    assert (fallbacks, runner.graphs) == (["attention", "silu"], None)
    assert "attention failed the check (error" in caplog.text
    assert "silu failed the check (RuntimeError: ptxas died)" in caplog.text


def test_a_graph_that_does_nothing_is_given_up(device, dtype, monkeypatch):
    monkeypatch.setattr(rowwise, "add_norm", refuse)
    monkeypatch.setattr(runner_module, "capture_for", lambda _: lambda launches: lambda: None)
    monkeypatch.setattr(Probe, "_run_alone", lambda it, name: it._expected * (name != "norm"))
    fallbacks, runner = load(device, dtype)
    assert (fallbacks, runner.graphs) == (["norm", "graphs"], None)


def test_launches_that_cannot_be_chained_cost_no_kernel(device, dtype, monkeypatch, caplog):
    def capture(runner, kernels, *sizes):
        return refuse() if kernels.is_chained else real_capture(runner, kernels, *sizes)

    real_capture = Runner.capture
    monkeypatch.setattr(forward, "can_chain", lambda _: True)
    monkeypatch.setattr(Runner, "capture", capture)
    monkeypatch.setattr(Probe, "_run_alone", lambda it, _: it._expected)
    fallbacks, runner = load(device, dtype)
    assert runner.graphs and not fallbacks
    assert "ptxas died): trying again without chained launches" in caplog.text


def test_the_benchmark_runs(device, dtype, monkeypatch):
    monkeypatch.setattr(Probe, "compare_triton", lambda _: [])  # slow, and tested above
    meter, limits = Meter(device, dtype, matrix_size=64, repeats=1), Limits(2, 8, 64, 0.9, 64)
    steps = {"mixed": [range(20, 21), range(3)], "long": [range(64, 65)]}
    lines = [*model_lines(meter, TINY, limits, steps, length=2), *sampler_lines(meter, 1, 301)]
    figures = ["% of the roofline", "too long", *["times transformers'"] * 2, "sampler"]
    for line, figure in zip(lines, [*figures, *["as fast as a torch sort"] * 2], strict=True):
        assert figure in line
