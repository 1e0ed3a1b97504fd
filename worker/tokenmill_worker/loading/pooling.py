"""Loads a model that embeds or reranks through transformers, and proves that it runs correctly."""

import logging
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill.model_config import rope_type_of
from tokenmill.pooler import Layer, Pooler
from tokenmill_worker.kernels.onednn import has_onednn, use_onednn
from tokenmill_worker.loading.network import cause_of, provide_code
from tokenmill_worker.loading.refusals import check_runnable, quantization_of, refusal
from tokenmill_worker.model.bert import Bert, is_plain_bert
from tokenmill_worker.model.pooling import PoolingModel

logger = logging.getLogger(__name__)

# The tokens that a device computes in the time that one more pass would cost it.
_PADDING = {"cpu": 48, "cuda": 2048}
_BERT_PADDING = 256
# The error allowed, as a share of the vector's length, or of 1 for a score near 0.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_CHANGING_ROPES = ("longrope", "su", "dynamic")
_PROBE_TEXTS = ("The old mill by the river ground wheat for seven villages.", "Rye")


class _Probe(NamedTuple):
    token_ids: list[int]
    second_start: int
    first_pooled: int = 0


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors)


def load_pooling_model(
    card: ModelCard,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    kernels: Literal["auto", "torch"] = "auto",
    trust_remote_code: bool = False,
) -> PoolingModel:
    """Raises StartupError if it cannot run here."""
    pooler = card.pooler
    assert pooler
    check_runnable(card, trust_remote_code=trust_remote_code)
    try:
        network = _read_network(card, pooler, device, trust_remote_code)
        tolerance, padding = _TOLERANCES[network.dtype], _PADDING[device]
        if device == "cpu" and kernels == "auto" and has_onednn():
            if is_plain_bert(network):
                network, padding = Bert(network), _BERT_PADDING
            else:
                use_onednn(network)
        layers = [_read_layer(card, layer) for layer in pooler.layers]
        head = nn.Sequential(*layers, getattr(nn, pooler.activation)()).to(device)
        model = PoolingModel(network, pooler.modes, head, most_padding=padding)
        # Such frequencies follow a pass's longest input, and are kept in the network meanwhile.
        has_changing_rope = rope_type_of(card.text_config) in _CHANGING_ROPES
        model.is_reentrant = not (has_changing_rope or "auto_map" in card.config)
        if has_changing_rope or not _ignores_padding(model, card, pooler, tolerance):
            logger.warning("inputs of unequal length will not share a pass: padding changes them")
            model.most_padding = 0
    except Exception as error:  # another's code may raise anything
        raise refusal(card.name, cause_of(error)) from error
    return model


def _read_network(card: ModelCard, pooler: Pooler, device: str, trust_remote_code: bool) -> Any:
    """In float32 on a CPU, and on a GPU as its checkpoint is."""
    if method := quantization_of(card.config):
        raise StartupError(f"its weights are quantised with {method}")
    if card.config.get("model_type") == "big_bird":
        raise StartupError("a short input changes its attention for all later ones")
    provide_code(card, trust_remote_code)
    options = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(card.folder, **options)
    auto: Any = transformers.AutoModel
    if not pooler.modes:
        auto = transformers.AutoModelForSequenceClassification
    elif config.is_encoder_decoder or "EncoderModel" in str(config.architectures):
        auto = transformers.AutoModelForTextEncoding
    # A decoder's classifier finds the last token by the padding's id.
    if getattr(text_config := config.get_text_config(), "pad_token_id", None) is None:
        pad_token = card.tokenizer_config.get("pad_token") or ""
        text_config.pad_token_id = card.tokenizer.token_id(pad_token) or 0
    network, report = auto.from_pretrained(
        card.folder,
        config=config,
        dtype=torch.float32 if device == "cpu" else "auto",
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )
    # BERT's own "pooler" feeds only a classifier.
    unused = ("pooler.",) if pooler.modes else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise StartupError(f"its checkpoint lacks weights, such as {missing[0]}")
    return network.to(device).eval()


def _read_layer(card: ModelCard, layer: Layer) -> nn.Module:
    if layer.kind == "Normalize":
        return _Normalize()
    if not (path := card.folder / layer.folder / "model.safetensors").is_file():
        raise StartupError(f"its module {layer.folder!r} has no model.safetensors")
    weights = {name.rpartition(".")[2]: tensor for name, tensor in load_file(path).items()}
    shape = weights["weight"].shape
    module = (
        nn.Linear(shape[1], shape[0], bias="bias" in weights)
        if layer.kind == "Dense"
        else nn.LayerNorm(shape[0])
    )
    module.load_state_dict(weights)
    return nn.Sequential(module, getattr(nn, layer.activation)())


def _ignores_padding(
    model: PoolingModel, card: ModelCard, pooler: Pooler, tolerance: float
) -> bool:
    texts = (card.tokenizer.encode(text, add_special_tokens=True) for text in _PROBE_TEXTS)
    long, short = (_Probe(ids[: card.context_length], len(ids)) for ids in texts)
    [alone], [_, padded] = model.forward([short]), model.forward([long, short])
    if len(alone) != pooler.width:
        raise StartupError(f"it gives {len(alone)} values, and its files state {pooler.width}")
    error, length = map(float, np.linalg.norm([padded - alone, alone], axis=1))
    return error <= tolerance * max(length, 1)
