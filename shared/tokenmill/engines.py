"""The engines that a worker can run, and the parameters and models that some cannot honour.

A *use* names something that a job asks of an engine: a request's parameter, or `parameter:case`
where only some of its values are hard. A worker states the uses that it refuses, each with the
message for the client.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias

from tokenmill.errors import StartupError
from tokenmill.framing import Frame
from tokenmill.params import SamplingParams

if TYPE_CHECKING:  # the settings import this module, and must stay quick to import
    from tokenmill.catalog import ModelCard
    from tokenmill.pooler import Pooler

EngineName: TypeAlias = Literal["builtin", "vllm", "sglang", "trtllm", "llama.cpp"]

LONG_BIAS = 1024
"""vLLM holds no more entries of `logit_bias` than this."""

# TensorRT-LLM's largest bias stands in for a mask, and is still enough when divided by this.
_HIGH_PENALTY = 2.0

_BY_EVERY_ATTACHED = {
    "logits_processor_args": "plugins run only in the built-in engine",
    "logprobs_mode": "only raw logprobs are served",
}
_NO_SALT = {"cache_salt": "it cannot keep cached prefixes apart"}
_NO_SCORES = {"prompt_logprobs": "it gives no logprobs of a prompt, which 'echo' needs too"}
_BY_ENGINE: dict[str, dict[str, str]] = {
    "vllm": {"logit_bias:long": f"it takes at most {LONG_BIAS} entries"},
    "sglang": {
        "logprobs:reshaped": "it takes them after the temperature, biases, penalties and masks",
        "repetition_penalty": "its own leaves out the prompt. Send 1, as a model may set another",
    },
    "trtllm": {
        **_NO_SALT,
        **_NO_SCORES,
        "logprobs": "it names the tokens by text, and not by id",
        "repetition_penalty:high": f"above {_HIGH_PENALTY:g}, it defeats a format or a ban",
    },
    "llama.cpp": _NO_SALT | _NO_SCORES,
}

# The engines that embed and rerank, each with the layers that it applies after the pooling.
_POOLING_LAYERS = {"vllm": ("Dense",), "llama.cpp": ()}
# The poolings that both have, by their own names.
_MODES = {"cls": "cls", "mean": "mean", "lasttoken": "last"}


def uses_of(params: SamplingParams, cache_salt: str) -> list[str]:
    has_logprobs = params.logprobs is not None
    uses = {
        "cache_salt": cache_salt,
        "frequency_penalty": params.frequency_penalty,
        "logit_bias": params.logit_bias,
        "logit_bias:long": len(params.logit_bias) > LONG_BIAS,
        "logits_processor_args": params.processors,
        "logprobs": has_logprobs,
        "logprobs:reshaped": has_logprobs and _reshapes_logits(params),
        "logprobs_mode": has_logprobs and params.logprobs_mode != "raw",
        "min_p": not params.is_greedy and params.min_p,
        "presence_penalty": params.presence_penalty,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "repetition_penalty": params.repetition_penalty != 1,
        "repetition_penalty:high": params.repetition_penalty > _HIGH_PENALTY and has_bans(params),
        "seed": not params.is_greedy and not params.is_seed_drawn,
    }
    return [use for use, is_used in uses.items() if is_used]


def has_bans(params: SamplingParams) -> bool:
    """Whether some token may not be drawn at some point."""
    return any((params.allowed_token_ids, params.bad_words, params.grammar, params.min_tokens))


def param_in(message: str) -> str:
    """The parameter that a refusal's message is about."""
    return message.split("'")[1]


def refusals_of(engine: str, found: Mapping[str, str] | None = None) -> dict[str, str]:
    """The message for each use that the engine refuses. `found` has one server's own reasons."""
    if engine == "builtin":
        return {}
    reasons = {**(found or {}), **_BY_EVERY_ATTACHED, **_BY_ENGINE[engine]}
    return {
        use: f"'{use.partition(':')[0]}' cannot be honoured by {engine}: {reason}."
        for use, reason in reasons.items()
    }


def check_can_pool(engine: str, card: "ModelCard") -> None:
    """Raises StartupError if the engine would not give this model's own vectors or scores."""
    if engine == "builtin" or not card.pooler:
        return
    reason = _why_not_pooled(engine, card.pooler)
    if engine == "llama.cpp" and Frame.of(card).has_types:
        reason = "it ignores the token types by which this model tells a query from a document"
    if reason:
        raise StartupError(f"{engine} cannot serve {card.name}: {reason}. Use the built-in engine")


def task_flags(engine: str, pooler: "Pooler | None") -> list[str]:
    """What the engine must be started with for a model that has passed `check_can_pool`."""
    if pooler is None:
        return []
    if pooler.task == "rerank":
        return ["--runner", "pooling"] if engine == "vllm" else ["--reranking"]
    mode = _MODES[pooler.modes[0]]
    if engine == "vllm":
        return ["--runner", "pooling", "--pooler-config.pooling_type", mode.upper()]
    return ["--embeddings", "--pooling", mode]


def _why_not_pooled(engine: str, pooler: "Pooler") -> str | None:
    if engine not in _POOLING_LAYERS:
        return f"of the attached engines, only {' and '.join(_POOLING_LAYERS)} embed and rerank"
    if pooler.task == "rerank":
        return "its score does not come from a classifier in the network" if pooler.modes else None
    if len(pooler.modes) > 1 or pooler.modes[0] not in _MODES:
        return f"it pools by {' and '.join(pooler.modes)}, and not by one of {', '.join(_MODES)}"
    # The worker itself normalises at the end.
    for layer in pooler.layers[: -1 if pooler.normalizes else None]:
        if layer.kind not in _POOLING_LAYERS[engine]:
            return f"the engine would leave out its {layer.kind} layer"
    if not pooler.pools_prompt and any(pooler.prompts.values()) and pooler.modes != ("lasttoken",):
        return "the engine would pool its prompts' tokens too, against 'include_prompt'"
    return None


def _reshapes_logits(params: SamplingParams) -> bool:
    """Whether logprobs that are taken as the token is drawn would differ from the model's own."""
    filters = params.temperature, params.top_k, params.top_p, params.min_p
    penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
    return (
        (not params.is_greedy and filters != (1, 0, 1, 0))
        or penalties != (1, 0, 0)
        or bool(params.logit_bias)
        or has_bans(params)
    )
