"""Has transformers build a checkpoint's text model, with plain weights and no towers."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from tokenmill.catalog import ModelCard, locate
from tokenmill.errors import StartupError
from tokenmill_worker.loading.fp8 import read_fp8_weights
from tokenmill_worker.loading.refusals import quantization_of

logger = logging.getLogger(__name__)


def load_network(card: ModelCard, device: str, trust_remote_code: bool) -> Any:
    provide_code(card, trust_remote_code)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    network, missing_keys = _read(card, dtype, trust_remote_code)
    towers = dict(_find_towers(network))
    # The modules stay, since a model may ask its tower for a device even when it has only text.
    for tower in towers.values():
        for tensor in (*tower.parameters(), *tower.buffers()):
            tensor.data = tensor.new_empty(0)
    if towers:
        logger.info("serving text alone, without %s", ", ".join(towers))
    prefixes = tuple(f"{name}." for name in towers)
    if missing := sorted(key for key in missing_keys if not key.startswith(prefixes)):
        raise StartupError(f"its checkpoint lacks weights for a causal model, such as {missing[0]}")
    return network.to(device).eval()


def provide_code(card: ModelCard, trust_remote_code: bool) -> None:
    """For a model that brings its own."""
    if "auto_map" in card.config:
        if trust_remote_code:
            _fetch_code(card)
        elif card.config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise StartupError("it brings its own code, which runs only with --trust-remote-code")


def cause_of(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, StartupError):
        return cause
    return f"transformers raised {type(error).__name__}: {cause}"


def _read(card: ModelCard, dtype: torch.dtype, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """The model, and the weights that the checkpoint lacks for it."""
    config = transformers.AutoConfig.from_pretrained(
        card.folder, trust_remote_code=trust_remote_code
    )
    config = getattr(config, "thinker_config", config)  # an omni model's other parts speak
    if config.model_type == "gemma3n":  # its tower cannot even be built without timm
        config = config.text_config
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal |= trust_remote_code and "AutoModelForCausalLM" in card.config.get("auto_map", ())
    auto: Any = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMultimodalLM
    )
    options = {"dtype": dtype, "output_loading_info": True}
    if method := quantization_of(card.config):
        size = f"{dtype.itemsize} bytes each"
        logger.warning("the %s weights of %s are expanded to %s", method, card.name, size)
    if method == "fp8":
        for each in (config, config.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
        # Only a model's own class takes weights in place of a folder.
        with torch.device("meta"):
            empty = auto.from_config(config, trust_remote_code=trust_remote_code)
        weights = read_fp8_weights(card)
        network, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=weights, **options
        )
        return network, report["missing_keys"]
    if method == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    network, report = auto.from_pretrained(
        card.folder,
        config=config,
        trust_remote_code=trust_remote_code,
        use_safetensors=True,
        **options,
    )
    return network, report["missing_keys"]


def _find_towers(network: Any) -> Iterator[tuple[str, Any]]:
    """The outermost modules that are built from another sub-config than the text's."""
    config = network.config
    found: list[str] = []
    parts = {type(getattr(config, key, None)) for key in config.sub_configs}
    parts -= {type(config.get_text_config(decoder=True)), type(None)}
    for name, module in network.named_modules():
        is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) in parts
        if is_tower and not name.startswith(tuple(found)):
            found.append(f"{name}.")
            yield name, module


def _fetch_code(card: ModelCard) -> None:
    """A card's name may be an alias, so the repository and commit are read from its folder."""
    if card.folder.parent.name != "snapshots":
        return
    kind, _, repository = card.folder.parent.parent.name.partition("--")
    if kind == "models":
        locate(f"{repository.replace('--', '/')}@{card.folder.name}", ["*.py"])
