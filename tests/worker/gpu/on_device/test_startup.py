"""The check at start, and the whole engine behind it."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import make_checkpoint
from tests.worker.gpu.on_device.shapes import TINY, architecture_of
from tokenmill_worker.kernels.gpu import rowwise
from tokenmill_worker.kernels.gpu.attention import Attention
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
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
    monkeypatch.setattr(Attention, "__call__", lambda *given: attend(*given[:-1], None))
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


def test_the_engine_generates_what_it_does_on_the_twins(device, dtype, tmp_path):
    pytest.importorskip("llguidance")
    pytest.importorskip("pydantic_settings")
    from tests.worker.engine.driver import ids_of, make_engine, make_job, run_all
    from tokenmill.catalog import open_model
    from tokenmill_worker.model.architecture import read_architecture
    from tokenmill_worker.model.checkpoint import Checkpoint
    from tokenmill_worker.model.weights import WeightReader
    from tokenmill_worker.sampling.sampler import BatchSampler, create_sampler

    sizes = {"num_attention_heads": 3, "num_key_value_heads": 1}
    card = open_model(str(make_checkpoint(tmp_path, "qwen2", head_dim=64, **sizes)))
    architecture = read_architecture(card.config)
    # In 16 bits rounding decides near ties, so a card is held to each job's first, greedy token.
    is_exact = dtype is torch.float32
    dtype = dtype if is_exact else torch.float16
    options = {"max_tokens": 4 if is_exact else 1, "ignore_eos": True}
    jobs = [
        make_job(card, range(22), id="long", temperature=0, **options),
        make_job(card, [5, 6], id="drawn", top_k=20 if is_exact else 1, top_p=0.9, **options),
        make_job(card, [7], id="short", temperature=0, repetition_penalty=1.3, **options),
    ]

    def generate(kernels, sampler):
        loader = GpuLoader(architecture, device, dtype, Limits(4, 1, 64, cache_tokens=128))
        model = loader.load(
            lambda chosen: WeightReader(Checkpoint(tmp_path), architecture, chosen).read_decoder(),
            kernels,
        )
        assert (loader.fallbacks, model.graphs is None) == ([], kernels == "torch")
        logs = run_all(make_engine(card, model, sampler, max_batch=4, max_step_tokens=16), jobs)
        return [ids_of(logs[job.id]) for job in jobs]

    expected = generate("torch", create_sampler(card, kernels="torch"))
    assert [len(ids) for ids in expected] == [options["max_tokens"]] * 3
    sampler = BatchSampler(card, TritonSampling(device.type, block=512))
    assert generate("auto", sampler) == expected


def test_the_benchmark_runs(device, dtype, monkeypatch):
    from benchmarks.gpu import Benchmark, Sizes

    monkeypatch.setattr(Probe, "compare_triton", lambda _: [])  # slow, and tested above
    sizes = Sizes(((1, 20),), (1,), 2, 2, 1, 301, bandwidth_bytes=2**16, repeats=1)
    text = "\n".join(Benchmark(device, dtype, sizes).lines({"tiny": TINY}))
    for figure in ("% of the roofline", "times transformers'", "as fast as a torch sort"):
        assert figure in text
