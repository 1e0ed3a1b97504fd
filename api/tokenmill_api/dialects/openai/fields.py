"""The parameters that all three endpoints share."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenmill import grammar
from tokenmill.errors import RequestError
from tokenmill_api import limits
from tokenmill_api.dialects.validation import (
    LABEL,
    Alternatives,
    Count,
    Entries,
    Fields,
    Hint,
    Items,
    Phrase,
    Refusal,
    Schema,
)
from tokenmill_api.prompting.constraints import OutputFormat, blaming, json_format

_BEAM_SEARCH = "there is no beam search"
_FIXED_WHITESPACE = "whitespace in JSON is bounded, and cannot be configured"
_NO_TAGS = "use 'tools', or a 'grammar'"
_NOT_STORED = "use /v1/responses or /v1/jobs"

RESPONSES_ONLY: Mapping[str, Refusal] = {
    "background": Refusal(_NOT_STORED, (False,)),
    "previous_response_id": Refusal("use /v1/responses"),
    "max_output_tokens": Refusal("use 'max_tokens'"),
}
STORE = Hint(_NOT_STORED, (False,))


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    place = "stream_options."
    hints = {"include_obfuscation": Hint("events are never padded", (False,))}


class JsonSchema(Fields):
    name: str = "response"
    description: str | None = None
    json_schema: Schema | None = Field(None, alias="schema")
    strict: bool | None = None
    """Refuses a schema that cannot be enforced whole."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_output(self) -> OutputFormat | None:
        return standard_format("response_format", self.type, self.json_schema)


class StructuredOutputs(Fields):
    """Exactly one of these."""

    json_schema: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    place = "structured_outputs."
    hints = {
        "whitespace_pattern": Hint(_FIXED_WHITESPACE),
        "disable_any_whitespace": Hint(_FIXED_WHITESPACE, (False,)),
    }
    refusals = {
        "disable_additional_properties": Refusal("say so in the schema", (False,)),
        "structural_tag": Refusal(_NO_TAGS),
    }


class SharedFields(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    """0 and -1 are off."""
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)
    n: int = Field(1, ge=1, le=limits.MAX_N)
    best_of: int | None = None
    """Only when equal to `n`."""

    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: Entries[Annotated[float, Field(ge=-100, le=100)]] = {}
    allowed_token_ids: Annotated[Items[int], Field(min_length=1)] | None = None
    bad_words: Items[Phrase] = Field([], max_length=limits.MAX_BAD_WORDS)
    logits_processor_args: Entries[dict[str, Any]] = {}
    """The arguments for each installed logits processor to apply, by its name."""

    min_tokens: Count = 0
    stop: Annotated[Items[Phrase], Field(max_length=limits.MAX_STOP_STRINGS)] | Phrase = []
    stop_token_ids: Items[int] = Field([], max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    prompt_logprobs: Alternatives | None = None
    logprobs_mode: Literal["raw", "processed", "raw_logprobs", "processed_logprobs"] = "raw"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keeps this many of the prompt's last tokens. -1 keeps as many as fit."""
    cache_salt: str = Field("", max_length=limits.MAX_PHRASE_LENGTH)
    prompt_cache_key: str | None = None
    """Requests that share it are sent to the same worker, while that has room."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    user: str | None = None
    """A hint, with no effect."""
    request_id: str | None = None
    """A hint, with no effect: a reply's id is its job's."""
    spaces_between_special_tokens: bool | None = None
    """A hint, with no effect: no space is ever added."""

    hints: ClassVar[Mapping[str, Hint]] = {
        **dict.fromkeys(("user", "request_id"), LABEL),
        "spaces_between_special_tokens": Hint(neutral=(False,)),
        "length_penalty": Hint(_BEAM_SEARCH, (1,)),
        "early_stopping": Hint(_BEAM_SEARCH, (False,)),
        "repetition_detection": Hint("use the penalties, or a logits processor"),
        "thinking_token_budget": Hint("a thought is limited only by the reply's length"),
        "guided_whitespace_pattern": Hint(_FIXED_WHITESPACE),
        "guided_decoding_backend": Hint("grammars run on llguidance", ("auto", "guidance")),
        "priority": Hint("the way a request is submitted sets its lane", (0,)),
        "mm_processor_kwargs": Hint("only text is served", ({},)),
    }
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "logits_processors": Refusal(
            "a request cannot name code. The operator installs a plugin, and a request passes its "
            "arguments in 'logits_processor_args': see docs/plugins.md"
        ),
        "vllm_xargs": Refusal("use 'logits_processor_args'", ({},)),
        "chat_template": Refusal("a request cannot carry code, and a template is code"),
        "use_beam_search": Refusal(_BEAM_SEARCH, (False,)),
        "logprob_token_ids": Refusal("only the most likely alternatives are reported", ([],)),
        "truncation_side": Refusal("a prompt is cut at its start", ("left",)),
        "structural_tag": Refusal(_NO_TAGS),
        "prompt_embeds": Refusal("a prompt is text or token ids"),
        "kv_transfer_params": Refusal("one worker both reads the prompt and generates", ({},)),
    }

    def output_format(self, standard: OutputFormat | None) -> OutputFormat | None:
        """`standard` is what the endpoint's own parameter asks for."""
        formats = [standard] if standard else []
        if wanted := self.structured_outputs:
            param = "structured_outputs"
            stated = _formats(
                [param] * 4, wanted.json_schema, wanted.regex, wanted.choice, wanted.grammar
            )
            stated += [json_format(param, None)] * wanted.json_object
            if not stated:  # a misspelt key would leave the reply free
                kinds = "'json', 'json_object', 'regex', 'choice' or 'grammar'"
                raise RequestError(f"'{param}' must have one of {kinds}.", param=param)
            formats += stated
        formats += _formats(
            ["guided_json", "guided_regex", "guided_choice", "guided_grammar"],
            self.guided_json,
            self.guided_regex,
            self.guided_choice,
            self.guided_grammar,
        )
        if len(formats) > 1:
            first, second = formats[0].param, formats[1].param
            rival = "" if first == second else f", and '{first}' gives one"
            raise RequestError(f"'{second}' is one output format too many{rival}.", param=second)
        return formats[0] if formats else None


def standard_format(param: str, kind: str, schema: JsonSchema | None) -> OutputFormat | None:
    """For OpenAI's three types of format."""
    if kind != "json_schema":
        if schema and schema.json_schema is not None:
            message = f"'{param}' has a schema, so its type must be 'json_schema', not {kind!r}."
            raise RequestError(message, param=param)
        return json_format(param, None) if kind == "json_object" else None
    if schema is None or schema.json_schema is None:
        raise RequestError(f"'{param}' asks for a JSON schema, but has no 'schema'.", param=param)
    return json_format(param, schema.json_schema, is_strict=bool(schema.strict))


def _formats(
    params: list[str],
    schema: Schema | str | None,
    regex: str | None,
    choice: list[str] | None,
    lark: str | None,
) -> list[OutputFormat]:
    formats = []
    if schema is not None:
        formats.append(json_format(params[0], _read_schema(schema, params[0]), is_strict=False))
    builders: list[Any] = [grammar.regex_grammar, grammar.choice_grammar, grammar.lark_grammar]
    for param, value, build in zip(params[1:], (regex, choice, lark), builders, strict=True):
        if value is not None:
            with blaming(param):
                formats.append(OutputFormat(param, build(value)))
    return formats


def _read_schema(schema: Schema | str, param: str) -> Schema:
    if isinstance(schema, dict):
        return schema
    try:
        return limits.decode_json(schema.encode())
    except RequestError as error:
        message = f"'{param}' is a string that holds no JSON schema. {error.message}"
        raise RequestError(message, param=param) from None
