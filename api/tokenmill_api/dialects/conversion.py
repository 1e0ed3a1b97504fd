"""The one conversion from what a request asks for to token ids and SamplingParams."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokenmill.engines import uses_of
from tokenmill.errors import RequestError
from tokenmill.params import PoolingParams, SamplingParams
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.dialects.generation import Generation, Prompts, Sampling
from tokenmill_api.dialects.lengths import check_fleet_holds, fitted, reply_limit, tokens_to_keep
from tokenmill_api.limits import MAX_CHOICES, MAX_REPEATED_VALUES, MAX_TOKENIZE_LENGTH
from tokenmill_api.prompting.constraints import enforceable_output
from tokenmill_api.prompting.conversation import Conversation, plan_reply, write_prompt
from tokenmill_api.prompting.ignored import Ignored, names_of
from tokenmill_api.prompting.served import ServedModel


@dataclass(frozen=True, slots=True)
class Prepared:
    prompts: list[list[int]]
    params: SamplingParams
    cache_salt: str
    view: bytes
    """All that rendering needs beyond the job. It is stored with it."""
    ignored: Sequence[Ignored] = ()
    pooling: PoolingParams | None = None


def convert(asked: Generation, model: ServedModel) -> Prepared:
    """Blocks. Raises RequestError for what this model cannot do."""
    prompts, sampling, view, output = asked.prompt, asked.sampling, asked.view, asked.output
    grammar, ignored = None, [*asked.ignored]
    if isinstance(prompts, Conversation):
        talk = fitted(prompts, asked, model)
        plan = plan_reply(talk, output, model, skip_special_tokens=sampling.skip_special_tokens)
        ignored += [*talk.ignored, *plan.ignored]
        prompts, grammar = Prompts(prompts.param, [plan.prompt]), plan.grammar
        view = view.with_syntax(plan.syntax)
        if not plan.has_text:  # stops end text, so they have nothing to end among calls
            model.prompts.check_ids(sampling.stop_token_ids, "stop_token_ids")
            sampling = replace(sampling, stop=(), stop_token_ids=())
    elif output:
        output, left_out = enforceable_output(output, model)
        grammar, ignored = output.grammar, ignored + left_out
    encoded = _encode(prompts, asked, model)
    check_fleet_holds(encoded, asked, model)
    max_tokens, unreached = reply_limit(asked, encoded, model.card.context_length)
    ignored += unreached
    params = _sampling_params(sampling, max_tokens, grammar, model)
    model.fleet_refusals.check(uses_of(params, asked.cache_salt))
    check_repeats(sampling.n, sum(map(len, encoded)) * asked.repeats_per_prompt_token)
    view = msgspec.structs.replace(view, ignored=names_of(ignored))
    return Prepared(encoded, params, asked.cache_salt, msgspec.json.encode(view), tuple(ignored))


def count_tokens(asked: Generation, model: ServedModel) -> tuple[int, list[Ignored]]:
    """Blocks. For a conversation, which may be longer than the context."""
    assert isinstance(asked.prompt, Conversation)
    talk = fitted(asked.prompt, asked, model)
    text = write_prompt(talk, talk.template(model))
    tokens = tokenize(text, talk.param, model, add_special_tokens=asked.add_special_tokens)
    return len(tokens), [*asked.ignored, *talk.ignored]


def tokenize(text: str, param: str, model: ServedModel, *, add_special_tokens: bool) -> list[int]:
    """For text that no context bounds."""
    if len(text) > MAX_TOKENIZE_LENGTH:
        message = f"'{param}' is longer than {MAX_TOKENIZE_LENGTH} characters."
        raise RequestError(message, param=param)
    return model.prompts.tokenize(text, add_special_tokens=add_special_tokens)


def check_repeats(n: int, num_values: int) -> None:
    """For what every choice repeats, which costs a worker nothing but holds the event loop."""
    if (n - 1) * num_values > MAX_REPEATED_VALUES:
        message = "'n' is too high for a reply in which every choice repeats so long a prompt."
        raise RequestError(message, param="n")


def _encode(prompts: Prompts, asked: Generation, model: ServedModel) -> list[list[int]]:
    if len(prompts.items) * asked.sampling.n > MAX_CHOICES:
        message = f"'n' times the number of prompts may be at most {MAX_CHOICES}."
        raise RequestError(message, param="n")
    keep, special = tokens_to_keep(asked, model), asked.add_special_tokens
    return [
        model.prompts.encode(prompt, param=prompts.param, add_special_tokens=special, keep=keep)
        for prompt in prompts.items
    ]


def _sampling_params(
    stated: Sampling, max_tokens: int, grammar: str | None, model: ServedModel
) -> SamplingParams:
    return SamplingParams(
        max_tokens=max_tokens,
        seed=secrets.randbits(64) if stated.seed is None else stated.seed % 2**64,
        is_seed_drawn=stated.seed is None,
        n=stated.n,
        **_filters(stated, model),
        presence_penalty=stated.presence_penalty,
        frequency_penalty=stated.frequency_penalty,
        **_token_rules(stated, model, grammar),
        grammar=grammar,
        processors=_processors(stated, model),
        min_tokens=stated.min_tokens,
        stop=tuple(stated.stop),
        ignore_eos=stated.ignore_eos,
        include_stop_str_in_output=stated.include_stop_str_in_output,
        skip_special_tokens=stated.skip_special_tokens,
        logprobs=stated.logprobs,
        prompt_logprobs=stated.prompt_logprobs,
        logprobs_mode=stated.logprobs_mode,
    )


def _filters(sampling: Sampling, model: ServedModel) -> dict[str, Any]:
    stated = {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
    }
    filters = model.sampling_defaults | {k: v for k, v in stated.items() if v is not None}
    if not 0 <= filters.get("top_k", 0) < model.card.vocab_size:
        filters["top_k"] = 0
    if filters.get("top_p") == 0:  # only the best token, which survives every filter
        filters |= {"top_p": 1.0, "top_k": 1}
    return filters


def _token_rules(stated: Sampling, model: ServedModel, grammar: str | None) -> dict[str, Any]:
    allowed = tuple(sorted(set(stated.allowed_token_ids)))
    model.prompts.check_ids(stated.logit_bias, "logit_bias")
    model.prompts.check_ids(allowed, "allowed_token_ids")
    model.prompts.check_ids(stated.stop_token_ids, "stop_token_ids")
    bad_words = _spellings(stated.bad_words, model.card.tokenizer)
    if allowed and bad_words and {(token_id,) for token_id in allowed} <= set(bad_words):
        message = "'bad_words' bans every token in 'allowed_token_ids'."
        raise RequestError(message, param="bad_words")
    if allowed and grammar and not model.grammars.can_begin_with(grammar, allowed):
        message = "'allowed_token_ids' has no token that the output format can begin with."
        raise RequestError(message, param="allowed_token_ids")
    return {
        "logit_bias": dict(stated.logit_bias),
        "allowed_token_ids": allowed or None,
        "bad_words": bad_words,
        "stop_token_ids": tuple(stated.stop_token_ids),
    }


def _processors(stated: Sampling, model: ServedModel) -> dict[str, dict[str, Any]]:
    param, checked = "logits_processor_args", {}
    for name, arguments in stated.logits_processor_args.items():
        if name not in model.plugins:
            installed = ", ".join(sorted(model.plugins)) or "none"
            message = f"'{param}' names {name[:64]!r}, but the installed ones are: {installed}."
            raise RequestError(message, param=param)
        try:
            checked[name] = model.plugins[name].check(arguments, model.card)
        except ValueError as error:
            raise RequestError(f"Invalid '{param}.{name}': {error}", param=param) from None
    return checked


def _spellings(words: Sequence[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens in the middle of a sentence, where a space leads it."""
    stripped = (word.lstrip() for word in words)
    texts = [text for word in stripped if word for text in (word, f" {word}")]
    texts += [word for word in words if word.isspace()]
    encoded = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return tuple(dict.fromkeys(filter(None, encoded)))
