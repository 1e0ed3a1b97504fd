"""Tokens a second through the whole engine, and through transformers' `generate`."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.meter import Meter
from tokenmill.catalog import ModelCard
from tokenmill.events import Ended
from tokenmill.jobs import Job
from tokenmill.params import SamplingParams
from tokenmill.tokenizer import Tokenizer
from tokenmill_worker.engine.batching import BatchingEngine
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
from tokenmill_worker.model.delegated_runner import without_cudnn_attention
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.sampling.sampler import BatchSampler


class Generation:
    """Greedy replies of `length` tokens, to prompts of that length."""

    def __init__(self, meter: Meter, config: dict[str, Any], length: int) -> None:
        self._meter = meter
        self._config = config
        self._length = length

    def our_rates(self, runner: Runner, counts: list[int], max_step_tokens: int) -> list[float]:
        card = _card_of(self._config, context_length=2 * self._length)
        engine = BatchingEngine(
            runner,
            BatchSampler(card, TritonSampling(self._meter.device.type)),
            tokenizer=card.tokenizer,
            eos_token_ids=(),
            context_length=card.context_length,
            max_batch=max(counts),
            max_step_tokens=max_step_tokens,
            overlap=True,
        )
        params = SamplingParams(max_tokens=self._length, seed=0, temperature=0)
        names = map(str, itertools.count())

        def generate(count: int) -> None:
            for name in itertools.islice(names, count):  # the salt keeps the prefix cache out of it
                prompts = [list(range(self._length))]
                engine.add(Job(id=name, prompts=prompts, params=params, cache_salt=name))
            while count:
                for ending in [event for _, event in engine.step() if isinstance(event, Ended)]:
                    if ending.code:
                        raise RuntimeError(ending.message)
                    count -= 1

        return [self._rate(count, partial(generate, count)) for count in counts]

    def transformers_rates(self, counts: list[int]) -> list[float]:
        with self._meter.device:
            config = AutoConfig.for_model(**self._config)
            model = AutoModelForCausalLM.from_config(config, dtype=self._meter.dtype).eval()
        lengths = {"min_new_tokens": self._length, "max_new_tokens": self._length}

        def generate(count: int) -> None:
            ones = torch.ones((count, self._length), device=self._meter.device).long()
            with without_cudnn_attention():  # or transformers would look slower than it can be
                model.generate(ones, attention_mask=ones, pad_token_id=0, **lengths)

        return [self._rate(count, partial(generate, count)) for count in counts]

    def _rate(self, count: int, generate: partial[None]) -> float:
        return count * self._length / self._meter.time(generate, repeats=1)


def _card_of(config: dict[str, Any], context_length: int) -> ModelCard:
    """Each token is a word, so there is text to detokenise."""
    words = {f"word{token_id}": token_id for token_id in range(config["vocab_size"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = Tokenizer(backend.to_str())
    return ModelCard(
        "", "", Path(), "", config, {}, {}, tokenizer, len(words), context_length, frozenset()
    )
