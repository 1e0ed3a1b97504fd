"""Loads a causal model of any family through transformers, and proves that it runs correctly."""

import logging
import math
from itertools import pairwise
from typing import Any

import torch
import transformers

from tokenmill.catalog import ModelCard, locate
from tokenmill.errors import StartupError
from tokenmill_worker.loading import capacity
from tokenmill_worker.loading.gpu import Limits
from tokenmill_worker.loading.pass_memory import divide_memory
from tokenmill_worker.model.delegated_passes import Planner
from tokenmill_worker.model.delegated_runner import DelegatedModel, without_cudnn_attention
from tokenmill_worker.model.interface import Model
from tokenmill_worker.scheduling.blocks import BlockPool
from tokenmill_worker.scheduling.packing import pack
from tokenmill_worker.scheduling.sequence import Chunk, Group, Sequence

logger = logging.getLogger(__name__)

# Where two sequences are cut, step by step: unequal chunks, which pad first the shorter sequence
# and then the longer one if they share a pass, and then equal ones on unequal pasts.
_PROBE_CUTS = ((0, 0), (18, 2), (19, 5), (22, 8), (23, 9))
_PROBE_CACHE_TOKENS = 256
# The error allowed, as a share of the logits' spread. GPT-2's logits lie near -100, where
# rounding to bfloat16 alone costs about a tenth of the spread.
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.3}
_PROBE_TEXT = "The old mill by the river ground wheat for seven villages, until the flood of 1908. "
_GPU_PADDING = 512  # a GPU computes about as many tokens while Python launches one pass


def load_delegated(
    card: ModelCard,
    *,
    device: str,
    kv_cache_tokens: int | None,
    trust_remote_code: bool,
    reason: str,
    gpu_memory_utilization: float = 0.9,
    max_batch: int = 32,
    max_step_tokens: int = 256,
) -> Model:
    """`reason` says why the model is not native. Raises StartupError if it cannot run here."""
    try:
        network = _load_network(card, device, trust_remote_code)
        trial = DelegatedModel(network, num_tokens=_PROBE_CACHE_TOKENS)
        _probe(trial, network, card)
        if device == "cpu":
            planner = Planner()
            kv_cache_tokens = kv_cache_tokens or capacity.cpu_cache_tokens(
                trial.bytes_per_token, card.context_length, max_batch
            )
        else:
            padding = _choose_padding(network, card)
            limits = Limits(
                max_batch,
                max_step_tokens,
                card.context_length,
                gpu_memory_utilization,
                kv_cache_tokens,
            )
            budget, kv_cache_tokens = divide_memory(trial, card.vocab_size, limits)
            planner = Planner(padding, budget)
            logger.info("keeping %d MiB of the GPU for a forward pass", budget.num_bytes >> 20)
    except Exception as error:  # another's code may raise anything
        raise StartupError(f"model {card.name!r} cannot be served: {_cause(error)}") from error
    logger.info("running %s through transformers: %s", card.name, reason)
    model = DelegatedModel(network, num_tokens=kv_cache_tokens, planner=planner)
    try:
        model.allocate_like(trial)
    except RuntimeError as error:
        raise StartupError(f"a KV cache of {kv_cache_tokens} tokens does not fit") from error
    return model


def _cause(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, StartupError):
        return cause
    return f"transformers raised {type(error).__name__}: {cause}"


def _choose_padding(network: Any, card: ModelCard) -> int:
    """A model that is right only without dummy tokens is still served, in more passes."""
    padded = DelegatedModel(network, num_tokens=_PROBE_CACHE_TOKENS, planner=Planner(_GPU_PADDING))
    try:
        _probe(padded, network, card)
    except Exception as error:
        logger.warning(
            "prompts of unequal length will not share a pass: with padding, %s", _cause(error)
        )
        return 0
    return _GPU_PADDING


def _load_network(card: ModelCard, device: str, trust_remote_code: bool) -> Any:
    if card.config.get("is_encoder_decoder"):
        raise StartupError("it is an encoder-decoder, and only causal models are supported")
    if "auto_map" in card.config:
        if trust_remote_code:
            _fetch_code(card)
        elif card.config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise StartupError("it brings its own code, which runs only with --trust-remote-code")
    causal_models: Any = transformers.AutoModelForCausalLM
    network, report = causal_models.from_pretrained(
        card.folder,
        dtype=torch.float32 if device == "cpu" else torch.bfloat16,
        trust_remote_code=trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"its checkpoint lacks weights for a causal model, such as {missing[0]}")
    return network.to(device).eval()


def _fetch_code(card: ModelCard) -> None:
    """A card's name may be an alias, so the repository and commit are read from its folder."""
    if card.folder.parent.name != "snapshots":
        return
    kind, _, repository = card.folder.parent.parent.name.partition("--")
    if kind == "models":
        locate(f"{repository.replace('--', '/')}@{card.folder.name}", ["*.py"])


def _probe(model: Model, network: Any, card: ModelCard) -> None:
    """Compares chunked, batched and paged logits with those of the model's own plain pass."""
    text = card.tokenizer.encode(_PROBE_TEXT * 4, add_special_tokens=False)
    long, short = _PROBE_CUTS[-1]
    sequences = [Sequence(Group(0, 0, b""), ids) for ids in (text[:long], text[-short:])]
    pool = BlockPool(model.num_blocks, model.block_size)
    plain = []
    for sequence in sequences:
        pool.grow(sequence, len(sequence.token_ids))
        with torch.inference_mode(), without_cudnn_attention():
            token_ids = torch.tensor([sequence.token_ids], device=network.device)
            plain.append(network(input_ids=token_ids, use_cache=False).logits[0].float())
    expected, actual = [], []
    for starts, ends in pairwise(_PROBE_CUTS):
        spans = list(zip(sequences, plain, starts, ends, strict=True))
        chunks = [Chunk(sequence, start, end, end - start) for sequence, _, start, end in spans]
        actual.append(model.forward(pack(chunks)))
        expected += [logits[start:end] for _, logits, start, end in spans]
    if actual[0].shape[1] != card.vocab_size:
        raise StartupError(f"it gives {actual[0].shape[1]} logits for {card.vocab_size} tokens")
    wanted, got = torch.cat(expected).log_softmax(1), torch.cat(actual).log_softmax(1)
    error = float(((got - wanted).square().mean(1).sqrt() / wanted.std(1)).max())
    if math.isnan(error) or error > _TOLERANCES[network.dtype]:
        raise StartupError(
            "its logits change when a text is fed in pieces or in a batch, so it is not causal, "
            "or it keeps state other than keys and values"
        )
