"""How a model turns a whole input into one vector, as sentence-transformers' files describe it.

An embedding model has `modules.json`, which lists the network, a pooling of its token states, and
any layers after that. A reranker reads a query and a document together: its vector is one score.
"""

import logging
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec

from tokenmill.errors import StartupError
from tokenmill.model_types import model_type_of

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

Task: TypeAlias = Literal["generate", "embed", "rerank"]
Mode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

POOLER_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
)
POOLER_WEIGHTS = "[0-9]_*/model.safetensors"

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")
# Older files have a switch for each mode. Their vectors are joined in this order.
_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These number their positions from the padding token's id on, and so hold fewer than they state.
_OFFSET_TYPES = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


class Layer(msgspec.Struct, frozen=True):
    """One that follows the pooling. `folder` has its weights."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    folder: str = ""
    activation: str = "Identity"


class Pooler(msgspec.Struct, frozen=True, kw_only=True):
    task: Literal["embed", "rerank"]
    width: int
    """Of a vector."""
    modes: tuple[Mode, ...] = ()
    """Their vectors are joined. There are none if the network ends in a classifier of its own."""
    layers: tuple[Layer, ...] = ()
    activation: str = "Identity"
    """The class in torch.nn that a score goes through last."""
    max_length: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = {}
    """Texts that may go before an input, by name."""
    default_prompt: str = ""
    pools_prompt: bool = True

    @property
    def normalizes(self) -> bool:
        return bool(self.layers) and self.layers[-1].kind == "Normalize"

    @property
    def essence(self) -> list[object]:
        """What bears on the vector of given token ids. It is part of a stored fingerprint."""
        layers = [[layer.kind, layer.activation] for layer in self.layers]
        return [self.task, list(self.modes), layers, self.activation]


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Network(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


class _Options(msgspec.Struct):
    model_type: str = ""
    activation_fn: str | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Pooling(msgspec.Struct):
    embedding_dimension: int = 0
    word_embedding_dimension: int = 0
    pooling_mode: Mode | tuple[Mode, ...] = ()
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    out_features: int
    activation_function: str = "Tanh"
    use_residual: bool = False


def read_pooler(
    folder: Path, config: dict[str, Any], tokenizer_config: dict[str, Any]
) -> Pooler | None:
    """None for a model that generates, or that does none of the three tasks."""
    modules = _read(folder / "modules.json", list[_Module]) or []
    pooler = _read_head(folder, config, modules)
    if pooler is None:
        return None
    network = _read(folder / "sentence_bert_config.json", _Network) or _Network()
    options = _read(folder / "config_sentence_transformers.json", _Options) or _Options()
    if "message" in network.modality_config:
        raise _unsupported(folder, "its inputs go through a chat template")
    if network.processing_kwargs or options.truncate_dim:
        setting = "truncate_dim" if options.truncate_dim else "processing_kwargs"
        raise _unsupported(folder, f"it was saved with {setting}")
    is_reranker = pooler.task == "rerank" or options.model_type == "CrossEncoder"
    if is_reranker and pooler.width != 1:
        raise _unsupported(folder, f"it gives {pooler.width} scores for a pair, and not one")
    prompts = {name: text or "" for name, text in options.prompts.items()}
    return msgspec.structs.replace(
        pooler,
        task="rerank" if is_reranker else "embed",
        activation=_score_activation(folder, config, options) if is_reranker else "Identity",
        max_length=_max_length(network, config, tokenizer_config),
        lowers_case=network.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(options.default_prompt_name or "", ""),
    )


def _read_head(folder: Path, config: dict[str, Any], modules: list[_Module]) -> Pooler | None:
    """What follows the network."""
    kinds = [module.kind for module in modules]
    if "Pooling" in kinds:
        if kinds[:2] != ["Transformer", "Pooling"]:
            raise _unsupported(folder, f"its modules are {', '.join(kinds)}")
        return _read_modules(folder, modules[1], modules[2:])
    [name, *_] = map(str, config.get("architectures") or [""])
    if name.endswith("ForSequenceClassification"):
        num_labels = len(config.get("id2label") or ()) or config.get("num_labels")
        return Pooler(task="rerank", width=1) if num_labels == 1 else None
    known = model_type_of(config)
    is_encoder = known and known.kind == "encoder" and not config.get("is_decoder")
    if not (is_encoder and name.endswith(("Model", "ForMaskedLM"))):
        return None
    if len(modules) > 1:
        raise _unsupported(folder, f"its modules are {', '.join(kinds)}")
    logger.warning("%s states no pooling, so the mean of its token states is taken", folder)
    width = config.get("hidden_size") or config.get("dim") or config.get("d_model")
    return Pooler(task="embed", width=width, modes=("mean",)) if isinstance(width, int) else None


def _read_modules(folder: Path, first: _Module, others: list[_Module]) -> Pooler:
    pooling = _read_config(folder, first, _Pooling)
    switches = _read_config(folder, first, dict[str, Any])
    stated = pooling.pooling_mode
    modes = (stated,) if isinstance(stated, str) else stated
    modes = modes or tuple(mode for key, mode in _SWITCHES.items() if switches.get(key))
    modes = modes or ("mean",)
    width = (pooling.embedding_dimension or pooling.word_embedding_dimension) * len(modes)
    layers = []
    for module in others:
        match module.kind:
            case "Dense" if not (dense := _read_config(folder, module, _Dense)).use_residual:
                activation = _activation(folder, dense.activation_function)
                layers.append(Layer("Dense", module.path, activation))
                width = dense.out_features
            case "LayerNorm":
                layers.append(Layer("LayerNorm", module.path))
            case "Normalize":
                layers.append(Layer("Normalize"))
            case "Dropout":  # which acts only in training
                pass
            case _:
                raise _unsupported(folder, f"its module {module.path!r} is not implemented")
    return Pooler(
        task="embed",
        width=width,
        modes=modes,
        layers=tuple(layers),
        pools_prompt=pooling.include_prompt,
    )


def _score_activation(folder: Path, config: dict[str, Any], options: _Options) -> str:
    """Each release of sentence-transformers has kept it in another place."""
    notes = config.get("sentence_transformers")
    stated = (
        options.activation_fn
        or (notes.get("activation_fn") if isinstance(notes, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    return _activation(folder, str(stated or "Sigmoid"))


def _activation(folder: Path, path: str) -> str:
    if (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise _unsupported(folder, f"its activation {path!r} is none of {', '.join(_ACTIVATIONS)}")
    return name


def _max_length(
    network: _Network, config: dict[str, Any], tokenizer_config: dict[str, Any]
) -> int | None:
    limits = [network.max_seq_length or tokenizer_config.get("model_max_length")]
    if config.get("model_type") in _OFFSET_TYPES and config.get("max_position_embeddings"):
        limits.append(config["max_position_embeddings"] - (config.get("pad_token_id") or 1) - 1)
    # A tokenizer that has no limit states 1e30.
    return min((it for it in limits if isinstance(it, int) and 0 < it < 2**31), default=None)


def _read_config(folder: Path, module: _Module, kind: type[_T]) -> _T:
    path = folder / module.path / "config.json"
    if "/" in module.path or module.path in ("", "..") or (found := _read(path, kind)) is None:
        raise StartupError(f"{folder} has no config.json for its module {module.path!r}")
    return found


def _read(path: Path, kind: type[_T]) -> _T | None:
    if not path.is_file():
        return None
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except ValueError as error:
        raise StartupError(f"{path} is not valid: {error}") from error


def _unsupported(folder: Path, reason: str) -> StartupError:
    return StartupError(f"the model in {folder} cannot be served: {reason} (docs/embeddings.md)")
