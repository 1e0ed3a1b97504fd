"""llama.cpp's llama-server, through /completion.

It streams nothing for a token that ends inside a character. The next event has the text of those
tokens and their number, which nearly always leaves one way to spell it.
"""

import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.events import Logprobs
from tokenmill.grammar import schema_of
from tokenmill_worker.attached.adapter import Adapter, Call, Chunk, Description, make_logprobs
from tokenmill_worker.attached.client import EngineError

_RANDOM_SEED = 2**32 - 1
# Some builds parse every reply as a chat, and fail on one that begins inside a character.
_PARSE_NOTHING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_MOST_SPELLINGS = 64
_LIST_LENGTHS = (64, 4096, 2**31 - 1)  # of alternatives, in the search for one token's logprob


class _Meta(msgspec.Struct):
    n_params: int
    size: int


class _Model(msgspec.Struct):
    meta: _Meta


class _Models(msgspec.Struct):
    data: list[_Model]


class _Settings(msgspec.Struct):
    n_ctx: int


class _Properties(msgspec.Struct):
    default_generation_settings: _Settings
    total_slots: int
    model_path: str
    build_info: str = ""


class _Slot(msgspec.Struct):
    is_processing: bool
    next_token: Any = None


class _Probability(msgspec.Struct):
    id: int
    logprob: float | None
    top_logprobs: "list[_Probability]" = []


class _Progress(msgspec.Struct):
    cache: int


class _Timings(msgspec.Struct):
    cache_n: int | None = None


class _Reply(msgspec.Struct):
    tokens: list[int] = []
    content: str = ""
    tokens_predicted: int = 0
    completion_probabilities: list[_Probability] = []
    prompt_progress: _Progress | None = None
    timings: _Timings | None = None
    error: Any = None


_EVENTS = msgspec.json.Decoder(_Reply)


class LlamaCpp(Adapter):
    penalises_prompt = True
    shares_prefixes = False

    async def identify(self) -> str:
        """The size tells one quantisation from another."""
        await self.client.ping("/health")
        models = (await self.client.get("/v1/models", _Models)).data
        path = (await self.client.get("/props", _Properties)).model_path
        return " ".join([path, *(f"({each.meta.size} bytes)" for each in models)])

    async def describe(self) -> Description:
        found = await self.client.get("/props", _Properties)
        context_length = found.default_generation_settings.n_ctx
        return Description(
            version=found.build_info,
            context_length=context_length,
            max_sequences=found.total_slots,
            cache_tokens=found.total_slots * context_length,
        )

    async def count_requests(self) -> int | None:
        slots = await self._slots()
        return sum(slot.is_processing for slot in slots) if slots else None

    async def progress(self) -> object:
        """A reply in which no character is ever whole is streamed as nothing at all."""
        return [slot.next_token for slot in await self._slots()]

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return (await self.client.post("/detokenize", {"tokens": token_ids}, _Reply)).content

    async def generate(self, call: Call) -> AsyncGenerator[Chunk]:
        sent: list[int] = []
        num_missing, spellings = 1, []
        if call.max_tokens > 1 and not call.has_changing_lift:
            body = self._body(call) | {"stream": True, "return_progress": True}
            async with aclosing(self.client.stream("/completion", body, _EVENTS)) as events:
                async for event in events:
                    if event.error:
                        raise self.client.failure(event.error)
                    if event.prompt_progress:
                        yield Chunk((), cached_tokens=event.prompt_progress.cache)
                        continue
                    token_ids = event.tokens
                    if num_missing := event.tokens_predicted - len(sent) - len(token_ids):
                        spellings = self._spellings(event, num_missing)
                        if len(spellings) != 1 or call.logprobs is not None:
                            break
                        token_ids = spellings[0]
                    sent += token_ids
                    yield Chunk(token_ids, _logprobs(event, call))
                else:
                    return
        # Drawing afresh would make split characters rarer, so the draws are held to the same text.
        for place in range(len(spellings[0]) if spellings else num_missing):
            allowed = sorted({each[place] for each in spellings}) or call.allowed
            seed = call.seed and call.seed + len(sent)
            prompt, grammar = [*call.prompt, *sent], None if sent else call.grammar
            chunk = await self._draw_one(
                replace(call, prompt=prompt, allowed=allowed, seed=seed, grammar=grammar)
            )
            sent += chunk.token_ids
            spellings = [each for each in spellings if each[place] == sent[-1]]
            yield chunk

    async def _slots(self) -> list[_Slot]:
        try:
            return await self.client.get("/slots", list[_Slot])
        except EngineError as error:
            if error.status != 501:  # with --no-slots
                raise
            return []

    def _spellings(self, event: _Reply, num_missing: int) -> list[list[int]]:
        """The tokens that an event may stand for. None do if the text is not the tokens' bytes."""
        if not event.tokens:
            return []
        text, last = event.content.encode(), self._tokenizer.token_bytes(event.tokens[0])

        def spell(start: int, count: int) -> Iterator[list[int]]:
            if not count:
                yield from [event.tokens] if text[start:] == last else []
                return
            for end in range(start + 1, len(text)):
                is_inside_character = text[end] & 0xC0 == 0x80
                token_id = self._tokenizer.id_of(text[start:end]) if is_inside_character else None
                if token_id is not None:
                    yield from ([token_id, *rest] for rest in spell(end, count - 1))

        return list(itertools.islice(spell(0, num_missing), _MOST_SPELLINGS))

    async def _draw_one(self, call: Call) -> Chunk:
        """Unstreamed, the id always comes."""
        reply = await self._complete(call)
        if len(reply.tokens) != 1:
            raise EngineError(f"it sent {len(reply.tokens)} token ids for one token")
        logprobs = _logprobs(reply, call)
        if call.logprobs is not None and not logprobs:
            logprobs = [await self._look_up(call, reply.tokens[0])]
        return Chunk(reply.tokens, logprobs, reply.timings.cache_n if reply.timings else None)

    async def _look_up(self, call: Call, token_id: int) -> Logprobs:
        """Part of a character has no logprobs, but is among the alternatives to a whole one."""
        whole = self._tokenizer.encode("a", add_special_tokens=False)[-1:]
        for length in _LIST_LENGTHS:
            other = Call(prompt=call.prompt, max_tokens=1, allowed=whole, logprobs=length)
            for position in (await self._complete(other)).completion_probabilities:
                listed = {each.id: each.logprob for each in position.top_logprobs}
                if token_id in listed:
                    return make_logprobs(listed[token_id], listed.items(), call.logprobs or 0)
        raise EngineError(f"it gives no logprob for token {token_id}")

    async def _complete(self, call: Call) -> _Reply:
        return await self.client.post("/completion", self._body(call) | {"n_predict": 1}, _Reply)

    def _body(self, call: Call) -> dict[str, Any]:
        schema = call.grammar and schema_of(call.grammar)
        penalties = call.repetition_penalty, call.presence_penalty, call.frequency_penalty
        # Its `ignore_eos` would ban the token, so that is left off, and a new call goes on.
        return ({"json_schema": schema} if schema else {}) | {
            "prompt": call.prompt,
            "n_predict": call.max_tokens,
            "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
            "temperature": call.temperature,
            "dynatemp_range": 0,
            "mirostat": 0,
            "top_k": call.top_k,
            "top_p": call.top_p,
            "min_p": call.min_p,
            "seed": _RANDOM_SEED if call.seed is None else call.seed,
            "repeat_last_n": 0 if penalties == (1, 0, 0) else len(call.prompt) + call.max_tokens,
            "repeat_penalty": call.repetition_penalty,
            "presence_penalty": call.presence_penalty,
            "frequency_penalty": call.frequency_penalty,
            "logit_bias": list(self._bias_with_allowed(call).items()),
            "ignore_eos": False,
            "stop": [],
            "chat_parser": _PARSE_NOTHING,
            "n_probs": 0 if call.logprobs is None else max(call.logprobs, 1),
            "post_sampling_probs": False,
            "return_tokens": True,
            "response_fields": list(_Reply.__struct_fields__),
        }


def _logprobs(reply: _Reply, call: Call) -> list[Logprobs]:
    return [
        make_logprobs(
            position.logprob,
            [(each.id, each.logprob) for each in position.top_logprobs],
            call.logprobs or 0,
        )
        for position in reply.completion_probabilities
    ]
