"""Builds an engine from the settings. Importing this imports torch."""

import logging
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Literal, TypeAlias

import torch

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill.events import Ended
from tokenmill.jobs import Job
from tokenmill.params import SamplingParams
from tokenmill_worker.engine.batching import BatchingEngine
from tokenmill_worker.engine.pooling import PoolingEngine
from tokenmill_worker.interface import Engine, EngineStats
from tokenmill_worker.loading.loader import NativeModel, load_model
from tokenmill_worker.model.interface import Model
from tokenmill_worker.sampling.sampler import create_sampler
from tokenmill_worker.scheduling.pooling import PoolingJobs

if TYPE_CHECKING:  # `make gpu-check` builds engines without pydantic
    from tokenmill.settings import WorkerSettings

logger = logging.getLogger(__name__)

Device: TypeAlias = Literal["cpu", "cuda"]

_DEFAULT_MAX_BATCH = {"cpu": 32, "cuda": 256}
_DEFAULT_MAX_STEP_TOKENS = {"cpu": 256, "cuda": 4096}
_DEFAULT_MAX_INPUTS = {"cpu": 128, "cuda": 1024}
_DEFAULT_POOLED_TOKENS = {"cpu": 1024, "cuda": 16384}
_FOR_GENERATING = ("quantize", "speculate", "kv_cache_tokens", "logits_processor")


def choose_device(wanted: Literal["auto", "cpu", "cuda"]) -> Device:
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise StartupError("--device cuda was given, but torch finds no CUDA device")
    return "cpu"


def build_engine(
    card: ModelCard,
    settings: "WorkerSettings",
    device: Device,
    load: Callable[..., Model] = load_model,
) -> Engine:
    """`load` takes the arguments of `load_model`."""
    card = card.with_context_at_most(settings.max_model_len)
    if card.pooler:
        return _build_pooling_engine(card, settings, device)
    max_batch = settings.max_batch or _DEFAULT_MAX_BATCH[device]
    max_step_tokens = settings.max_step_tokens or max(_DEFAULT_MAX_STEP_TOKENS[device], max_batch)
    if (per_stream := settings.prompt_tokens_per_stream) is None:
        per_stream = max(max_step_tokens // 80, 3) if device == "cpu" else 0
    model = load(
        card,
        device=device,
        kernels=settings.kernels,
        threads=settings.threads,
        quantize=settings.quantize,
        kv_cache_tokens=settings.kv_cache_tokens,
        max_batch=max_batch,
        max_step_tokens=max_step_tokens,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        trust_remote_code=settings.trust_remote_code,
    )
    sampler = create_sampler(
        card,
        device=device,
        kernels=settings.kernels,
        processors=settings.logits_processor,
        max_batch=max_batch,
        threads=settings.threads,
    )
    engine = BatchingEngine(
        model,
        sampler,
        tokenizer=card.tokenizer,
        eos_token_ids=card.eos_token_ids,
        context_length=min(card.context_length, model.num_blocks * model.block_size),
        max_batch=max_batch,
        max_step_tokens=max_step_tokens,
        speculate=settings.speculate == "ngram",
        overlap=device == "cuda",
        prompt_tokens_per_stream=per_stream,
    )
    _warm_up(engine)
    model_fallbacks = model.fallbacks if isinstance(model, NativeModel) else ()
    engine.stats.kernel_fallbacks = len(model_fallbacks) + len(sampler.fallbacks)
    return engine


def _build_pooling_engine(card: ModelCard, settings: "WorkerSettings", device: Device) -> Engine:
    from tokenmill_worker.loading.pooling import load_pooling_model  # this imports transformers

    for name in _FOR_GENERATING:
        if getattr(settings, name) not in (None, "off", []):
            flag = name.replace("_", "-")
            logger.warning("--%s has no effect on %s, which generates nothing", flag, card.name)
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    model = load_pooling_model(
        card, device=device, kernels=settings.kernels, trust_remote_code=settings.trust_remote_code
    )
    jobs = PoolingJobs(
        card,
        max_inputs=settings.max_batch or _DEFAULT_MAX_INPUTS[device],
        max_step_tokens=settings.max_step_tokens or _DEFAULT_POOLED_TOKENS[device],
    )
    has_teams = device == "cpu" and model.is_reentrant
    engine = PoolingEngine(model, jobs, torch.get_num_threads() if has_teams else 1)
    _warm_up(engine)
    return engine


def _warm_up(engine: Engine) -> None:
    """Compiles the kernels before any job's lease depends on them, and proves that they run."""
    params = SamplingParams(
        max_tokens=2, seed=0, top_k=8, top_p=0.9, presence_penalty=0.1, logprobs=1, ignore_eos=True
    )
    engine.add(Job(id="warm-up", prompts=[[0, 1]], params=params))
    endings: list[Ended] = []
    while not endings:
        endings = [event for _, event in engine.step() if isinstance(event, Ended)]
    if endings[0].code:
        raise StartupError(f"the model does not run: {endings[0].message}")
    for counter in fields(EngineStats):
        setattr(engine.stats, counter.name, counter.default)
