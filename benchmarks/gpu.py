"""The GPU path's speed on random weights: `make gpu-check`, or `python -m benchmarks.gpu`.

It drives the worker's runner and sampling kernels directly, with no scheduler and no store.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.batch import Indices
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
from tokenmill_worker.kernels.sampling import NONE, SlotTable, Step, Words
from tokenmill_worker.loading import capacity
from tokenmill_worker.loading.gpu import GpuLoader, Limits, compute_dtype
from tokenmill_worker.model.architecture import Architecture, read_architecture
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import (
    LLAMA_8B,
    QWEN_600M,
    made_up_batch,
    random_decoder,
    wanting_last_logits,
)
from tokenmill_worker.selfcheck.sampling import slot_header


@dataclass(frozen=True, slots=True)
class Sizes:
    decodes: Sequence[tuple[int, int]] = ((1, 512), (8, 512), (64, 512), (1, 32_768))
    """The sequences of a step, and the tokens that each has cached."""
    generation_batches: Sequence[int] = (1, 32)
    prompt_tokens: int = 128
    output_tokens: int = 64
    sampler_batch: int = 256
    sampler_vocabulary: int = 128_000
    bandwidth_bytes: int = 2**31
    repeats: int = 20


class Benchmark:
    def __init__(self, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> None:
        self.fallbacks: list[str] = []
        self._device = device
        self._dtype = dtype
        self._sizes = sizes
        self._bandwidth = self._measure_bandwidth()

    def lines(self, models: dict[str, dict[str, Any]]) -> Iterator[str]:
        yield f"memory bandwidth: {self._bandwidth / 1e9:.0f} GB/s"
        for name, config in models.items():
            yield name
            yield from self._model_lines(config)
        yield from self._sampler_lines()

    def _model_lines(self, config: dict[str, Any]) -> Iterator[str]:
        architecture, counts = read_architecture(config), self._sizes.generation_batches
        runner = self._load(architecture)
        for count, context in self._sizes.decodes:
            yield self._decode_line(runner, architecture, count, context)
        ours = [self._our_rate(runner, architecture.vocab_size, count) for count in counts]
        del runner
        gc.collect()
        for count, rate, theirs in zip(counts, ours, self._transformers_rates(config), strict=True):
            yield (
                f"  generation, batch {count}: {rate:.0f} tokens/s, "
                f"{rate / theirs:.1f} times transformers' {theirs:.0f}"
            )

    def _load(self, architecture: Architecture) -> Runner:
        sizes = self._sizes
        length = sizes.prompt_tokens + sizes.output_tokens
        shapes = [*sizes.decodes, *((count, length) for count in sizes.generation_batches)]
        limits = Limits(
            max_batch=max(count for count, _ in shapes),
            max_step_tokens=max(sizes.generation_batches) * sizes.prompt_tokens,
            context_length=max(context for _, context in shapes) + 1,
            cache_tokens=max(count * (context + 16) for count, context in shapes),
        )
        loader = GpuLoader(architecture, self._device, self._dtype, limits)
        runner = loader.load(lambda kernels: random_decoder(architecture, kernels, self._device))
        self.fallbacks += loader.fallbacks
        for cache in runner.caches:
            cache.normal_()
        return runner

    def _decode_line(
        self, runner: Runner, architecture: Architecture, count: int, context: int
    ) -> str:
        runs, tables = [range(context, context + 1)] * count, _tables(runner, count, context + 1)
        batch = made_up_batch(runs, tables, architecture.vocab_size)
        seconds = self._time(partial(runner.forward, batch))
        # A step reads every matrix once, but only a few rows of the embedding.
        weights = capacity.count_weights(replace(architecture, tied_embeddings=True))
        cached = count * context * sum(cache[:, 0].nbytes for cache in runner.caches)
        share = (weights * self._dtype.itemsize + cached) / self._bandwidth / seconds
        return (
            f"  decode, batch {count}, context {context}: "
            f"{seconds * 1e3:.2f} ms, {share:.0%} of the roofline"
        )

    def _our_rate(self, runner: Runner, vocab_size: int, count: int) -> float:
        prompt, output = self._sizes.prompt_tokens, self._sizes.output_tokens
        tables = _tables(runner, count, prompt + output)
        prefill = wanting_last_logits(made_up_batch([range(prompt)] * count, tables, vocab_size))
        decode = made_up_batch([range(1)] * count, tables, vocab_size)
        sample = self._sampler(count, slot_header(temperature=0, num_alternatives=NONE))

        def generate() -> None:
            batch = prefill
            for position in range(prompt, prompt + output):
                token_ids = sample(runner.forward(batch))[:, layout.TOKEN].copy()
                batch = replace(decode, token_ids=token_ids, positions=decode.positions + position)

        return count * output / self._time(generate, repeats=1)

    def _transformers_rates(self, config: dict[str, Any]) -> list[float]:
        from transformers import AutoConfig, AutoModelForCausalLM

        with self._device:
            settings = AutoConfig.for_model(**config)
            model = AutoModelForCausalLM.from_config(settings, dtype=self._dtype).eval()
        output, rates = self._sizes.output_tokens, []
        options = {"min_new_tokens": output, "max_new_tokens": output, "pad_token_id": 0}
        for count in self._sizes.generation_batches:
            ones = torch.ones((count, self._sizes.prompt_tokens), device=self._device).long()
            generate = partial(model.generate, ones, attention_mask=ones, **options)
            rates.append(count * output / self._time(generate, repeats=1))
        return rates

    def _sampler_lines(self) -> Iterator[str]:
        count, vocabulary = self._sizes.sampler_batch, self._sizes.sampler_vocabulary
        logits = 4 * torch.randn((count, vocabulary), device=self._device)
        yield f"sampler, batch {count}, vocabulary {vocabulary}"
        for top_k in (50, 0):
            header = slot_header(top_k=top_k, top_p=0.9, num_alternatives=NONE)
            ours = self._time(partial(self._sampler(count, header), logits))
            theirs = self._time(partial(_sample_by_sorting, logits, top_k, 0.9))
            yield (
                f"  top-k {top_k or 'off'}, top-p 0.9: {ours * 1e3:.3f} ms, "
                f"{theirs / ours:.1f} times as fast as a torch sort"
            )

    def _sampler(self, count: int, header: Words) -> Callable[[torch.Tensor], Words]:
        kernels, table = TritonSampling(self._device.type), SlotTable(count)
        table.words[:, : len(header)] = header
        draws = np.array([(row, row, row, NONE, NONE, NONE) for row in range(count)], np.int32)
        step = Step(draws, np.empty((0, 1), np.int32))
        return lambda logits: kernels.sample(logits, table, step)

    def _measure_bandwidth(self) -> float:
        """In bytes a second: the better of a read and a copy."""
        source = torch.ones(self._sizes.bandwidth_bytes // 4, device=self._device)
        copy = partial(torch.empty_like(source).copy_, source)
        return source.nbytes * max(1 / self._time(source.sum), 2 / self._time(copy))

    def _time(self, run: Callable[[], object], repeats: int | None = None) -> float:
        """The median of the seconds until the device is done, after one run to warm up."""
        times = []
        for _ in range(1 + (repeats or self._sizes.repeats)):
            started = time.perf_counter()
            run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])


def _tables(runner: Runner, count: int, length: int) -> Indices:
    width = -(-length // runner.block_size)
    return np.arange(count * width, dtype=np.int32).reshape(count, width)


def _sample_by_sorting(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    ranked, token_ids = logits.sort(descending=True)
    shares = ranked[:, : top_k or None].softmax(1)
    shares.masked_fill_(shares.cumsum(1) - shares >= top_p, 0)
    places = (shares / torch.empty_like(shares).exponential_()).argmax(1, keepdim=True)
    return token_ids.gather(1, places).cpu()


def main() -> None:
    device = torch.device("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    benchmark = Benchmark(device, compute_dtype(device), Sizes())
    for line in benchmark.lines({"Llama 3.1 8B": LLAMA_8B, "Qwen3 0.6B": QWEN_600M}):
        print(line, flush=True)
    print("targets: 80% of the roofline for the 8B at batch 1, and 10 times for the sampler")
    if benchmark.fallbacks:
        sys.exit(f"these figures are without what failed its check: {benchmark.fallbacks}")


if __name__ == "__main__":
    main()
