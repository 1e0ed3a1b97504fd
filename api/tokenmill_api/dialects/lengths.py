"""Divides a model's context between the prompt and the reply, and bounds the reply's size."""

from collections.abc import Sequence
from dataclasses import replace

from tokenmill.errors import RequestError
from tokenmill_api.dialects.generation import Generation
from tokenmill_api.limits import MAX_PROMPT_LOGPROBS, MAX_REPLY_LOGPROBS, MAX_REPLY_TOKENS
from tokenmill_api.prompting.conversation import Conversation, write_prompt
from tokenmill_api.prompting.ignored import Ignored
from tokenmill_api.prompting.served import ServedModel
from tokenmill_api.prompting.templates import Message
from tokenmill_api.prompting.truncation import drop_oldest

_AMPLE_ROOM = 1024


def fitted(conversation: Conversation, asked: Generation, model: ServedModel) -> Conversation:
    """Without the turns that have to give way to the reply, if the request lets any go."""
    if not conversation.may_drop_turns:
        return conversation
    template, context_length = conversation.template(model), model.fleet_context.limit
    room = min(_least_room(context_length), asked.length.stated or context_length)
    room = max(room, asked.sampling.min_tokens)

    def fits(messages: Sequence[Message]) -> bool:
        prompt = write_prompt(replace(conversation, messages=messages), template)
        special = asked.add_special_tokens
        return model.prompts.fits(prompt, context_length - room, add_special_tokens=special)

    return replace(conversation, messages=drop_oldest(conversation.messages, fits))


def tokens_to_keep(asked: Generation, model: ServedModel) -> int | None:
    keep, stated = asked.truncate_prompt_tokens, asked.length.stated
    context_length, fleet_length = model.card.context_length, model.fleet_context.length
    if keep == -1:
        reply = 1 if stated is None else stated
        if reply >= context_length:  # so it is only a ceiling
            reply = _least_room(context_length)
        if reply < fleet_length:
            return fleet_length - reply
        # No prompt is short enough for the whole reply, so the reply is what gives way.
        return max(1, min(context_length - reply, fleet_length - 1))
    if keep is not None and not 1 <= keep <= context_length:
        raise RequestError(
            f"'truncate_prompt_tokens' must be -1, or from 1 to {context_length}.",
            param="truncate_prompt_tokens",
        )
    return keep


def check_fleet_holds(prompts: list[list[int]], asked: Generation, model: ServedModel) -> None:
    """The reply's limit is not held to this: it moves to a larger worker, or ends with `length`."""
    limit, longest, param = model.fleet_context.limit, max(map(len, prompts)), asked.prompt.param
    if limit < model.card.context_length and longest + (asked.length.stated != 0) > limit:
        raise RequestError(
            f"This model's maximum context length is {limit} tokens on the workers that serve "
            f"it, but '{param}' has {longest} tokens, which leaves no room for a reply.",
            param=param,
            code="context_length_exceeded",
        )


def reply_limit(
    asked: Generation, prompts: list[list[int]], context_length: int
) -> tuple[int, list[Ignored]]:
    """A stated limit is a ceiling: where the context ends first, it has no effect."""
    length, param, min_tokens = asked.length, asked.prompt.param, asked.sampling.min_tokens
    longest = max(map(len, prompts))
    needed = 1 if length.stated is None else length.stated
    ignored = []
    if longest + needed > context_length:
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {context_length} tokens, but '{param}' "
            f"has {longest} tokens, which leaves no room for {needed} more ('{length.param}')."
        )
        if context_length - longest < max(_least_room(context_length), min_tokens):
            at_fault = param if longest == context_length else length.param
            raise RequestError(message, param=at_fault, code=code)
        ignored.append(Ignored(length.param, message, code))
    room = context_length - min(map(len, prompts))
    usual = max(length.default or room, min_tokens)
    max_tokens = min(room, usual if length.stated is None else length.stated)
    if min_tokens > max_tokens:
        message = f"'min_tokens' is above the {max_tokens} tokens that the reply may have."
        raise RequestError(message, param="min_tokens")
    return _within_limits(max_tokens, asked, prompts, context_length), ignored


def _within_limits(
    max_tokens: int, asked: Generation, prompts: list[list[int]], context_length: int
) -> int:
    """A ceiling that the client did not state gives way, as long as a reply is worth having."""
    sampling, param = asked.sampling, asked.length.param
    num_choices, num_scores = len(prompts) * sampling.n, _count_prompt_logprobs(asked, prompts)
    most = MAX_REPLY_TOKENS // num_choices
    excess, advice = f"{MAX_REPLY_TOKENS} tokens", "choices"
    if sampling.logprobs is not None:
        scored = (MAX_REPLY_LOGPROBS - num_scores) // (num_choices * (sampling.logprobs + 1))
        if scored <= most:
            most, excess = scored, f"{MAX_REPLY_LOGPROBS} logprobs"
            advice = "choices or alternatives"
    least = max(_least_room(context_length), sampling.min_tokens)
    if max_tokens <= most or (asked.length.stated is None and least <= most):
        return min(max_tokens, most)
    raise RequestError(
        f"A reply may have at most {excess}, and this one could have more with {max_tokens} tokens "
        f"for each choice. Set '{param}' to at most {most}, or ask for fewer {advice} in each "
        "request.",
        param=param,
    )


def _count_prompt_logprobs(asked: Generation, prompts: list[list[int]]) -> int:
    if asked.sampling.prompt_logprobs is None:
        return 0
    per_token, param = asked.sampling.prompt_logprobs + 1, asked.prompt.param
    longest, total = max(map(len, prompts)), sum(map(len, prompts))
    if longest * per_token > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"A prompt may have at most {MAX_PROMPT_LOGPROBS} logprobs, but '{param}' has "
            f"{longest} tokens with {per_token} each. Ask for fewer alternatives, or score at "
            f"most {MAX_PROMPT_LOGPROBS // per_token} tokens.",
            param=param,
        )
    if total * per_token > MAX_REPLY_LOGPROBS:
        raise RequestError(
            f"A reply may have at most {MAX_REPLY_LOGPROBS} logprobs, but '{param}' has {total} "
            f"tokens in all with {per_token} each. Ask for fewer alternatives, or send fewer "
            "prompts in each request.",
            param=param,
        )
    return total * per_token


def _least_room(context_length: int) -> int:
    """The room in which a reply is still worth having, when its client asked for more."""
    return min(_AMPLE_ROOM, -(-context_length // 4))
