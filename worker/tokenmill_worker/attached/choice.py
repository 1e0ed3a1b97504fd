"""Takes one choice to its end, in as many calls as that needs.

Each call goes on from the output so far. That is how a choice resumes after a failover, an error,
a token that was not legal, or an engine that stopped before the job's own rules did.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import msgspec

from tokenmill.events import Event, Logprobs, Prefilled, Token
from tokenmill.jobs import Job
from tokenmill_worker.attached.adapter import Adapter, Call, Chunk
from tokenmill_worker.attached.calls import CallMaker
from tokenmill_worker.attached.client import RETRY_SECONDS, EngineError, Refusal
from tokenmill_worker.attached.correction import draw_under_mask
from tokenmill_worker.attached.rules import ChoiceRules, JobFailure, JobRules
from tokenmill_worker.text.output import Output

logger = logging.getLogger(__name__)

_TOKENS_ON_OLD_BIAS = 32  # a reply that is drawn at random can spare the calls that exactness takes


@dataclass(slots=True, eq=False)
class JobContext:
    """What the choices of a job share."""

    job: Job
    adapter: Adapter
    calls: CallMaker
    rules: JobRules
    prefilled: set[int]
    emit: Callable[[Event], None]
    confirm_engine: Callable[[], Awaitable[None]]
    """Returns only if the engine is still there."""
    prompts_read: dict[int, asyncio.Event] = field(default_factory=dict)


class Choice:
    def __init__(self, context: JobContext, index: int, output: Output) -> None:
        self.index = index
        self.output = output
        self._context = context
        self._prompt = index // context.job.params.n
        self._leads = self._prompt not in context.prompts_read
        self._prompt_read = context.prompts_read.setdefault(self._prompt, asyncio.Event())
        self._rules: ChoiceRules | None = None
        self._cached_tokens = 0  # that the log has yet to be told of

    async def run(self) -> None:
        """Raises JobFailure. It may be cancelled, and then run again."""
        context, output = self._context, self.output
        if context.rules.are_any:  # anew, since a thread may still be at work on the old ones
            self._rules = ChoiceRules(context.rules, output.token_ids)
        if not self._leads:
            await self._prompt_read.wait()  # so that the prompt is in the engine's cache
        if self._prompt not in context.prefilled and context.job.params.prompt_logprobs is not None:
            await self._persist(self._score)
        while not output.finished:
            await self._persist(self._stream)
        self._report_prompt()
        context.emit(msgspec.structs.replace(output.finished, cached_tokens=self._cached_tokens))

    async def _persist(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """Returns once an attempt has succeeded, or has at least gained a token."""
        length = len(self.output.token_ids)
        for pause in (*RETRY_SECONDS, None):
            try:
                return await attempt()
            except Refusal as error:
                raise JobFailure("engine_refused", f"the engine refused it: {error}") from None
            except EngineError as error:
                await self._context.confirm_engine()
                logger.warning("a call for job %s failed: %s", self._context.job.id, error)
                if len(self.output.token_ids) > length:
                    return None
                if pause is None:
                    raise JobFailure("engine_error", f"the engine failed: {error}") from None
                await asyncio.sleep(pause)
        return None

    async def _score(self) -> None:
        job, calls = self._context.job, self._context.calls
        prompt, count = job.prompts[self._prompt], job.params.prompt_logprobs
        call = Call(prompt=prompt, max_tokens=1, logprobs=count, salt=calls.salt)
        scores = await self._context.adapter.score(call)
        if len(scores) != len(prompt) - 1:
            raise EngineError(f"it scored {len(scores)} of {len(prompt) - 1} prompt tokens")
        self._report_prompt(scores=scores)

    async def _stream(self) -> None:
        context, output = self._context, self.output
        length, is_greedy = len(output.token_ids), context.job.params.is_greedy
        outdating = context.calls.outdating(self.index, output.token_ids)
        call = self._next_call(is_brief=bool(outdating) and not is_greedy)
        try:
            offender = await self._follow(call, outdating if is_greedy else ())
        except EngineError:
            if call.grammar is None:
                raise
            context.rules.engine_grammar = None  # which may be all that it could not take
            await context.confirm_engine()
            return
        if offender is not None:
            await self._correct(offender)
        elif len(output.token_ids) == length:
            raise EngineError("it ended a reply without a token")

    def _next_call(self, is_brief: bool) -> Call:
        context, output, rules = self._context, self.output, self._rules
        params, limit = context.job.params, output.num_tokens_left
        if is_brief:
            limit = min(limit, _TOKENS_ON_OLD_BIAS)
        if rules is None:
            return context.calls.make(self.index, output.token_ids, limit)
        allowed = params.allowed_token_ids or ()
        return context.calls.make(
            self.index,
            output.token_ids,
            min(limit, rules.num_tokens_owed or limit),
            banned=rules.standing_bans,
            allowed=allowed if len(allowed) <= context.adapter.max_allowed else (),
            # No engine can resume a grammar.
            grammar=None if output.token_ids else context.rules.engine_grammar,
        )

    async def _follow(self, call: Call, outdating: Container[int]) -> int | None:
        """Takes a call's tokens, up to one that is illegal, which it returns."""
        output, rules = self.output, self._rules
        awaits_count = self._prompt not in self._context.prefilled
        async with aclosing(self._context.adapter.generate(call)) as chunks:
            async for chunk in chunks:
                if awaits_count and chunk.cached_tokens is not None:
                    self._cached_tokens, awaits_count = chunk.cached_tokens, False
                if chunk.token_ids and not self._prompt_read.is_set():
                    self._report_prompt()
                for place, token_id in enumerate(chunk.token_ids):
                    if output.finished:
                        break
                    if not 0 <= token_id < self._context.rules.vocab_size:
                        raise EngineError(f"it sent token {token_id}, beyond the vocabulary")
                    if rules and not await rules.allows(token_id):
                        return token_id
                    self._take(chunk, place)
                    if token_id in outdating:
                        return None
                if output.finished and not (awaits_count and chunk.is_last):
                    break
        return None

    async def _correct(self, offender: int) -> None:
        context, output = self._context, self.output
        assert self._rules
        mask = await self._rules.mask()
        if not mask.any():
            raise JobFailure("no_token_allowed", "the request's constraints leave no token to draw")
        make_call = partial(context.calls.make, self.index, output.token_ids, 1)
        adapter, max_bias = context.adapter, context.calls.max_bias
        if mask.sum() > 1 or context.job.params.logprobs is not None:
            self._take(await draw_under_mask(adapter, make_call, mask, offender, max_bias), 0)
        # Text that the grammar dictates needs no engine, unless its logprobs are wanted.
        while not output.finished and context.job.params.logprobs is None:
            await asyncio.sleep(0)
            if (mask := await self._rules.mask()).sum() != 1:
                return
            self._take(Chunk([int(mask.argmax())]), 0)

    def _take(self, chunk: Chunk, place: int) -> None:
        token_id, logprobs = chunk.token_ids[place], None
        if self._context.job.params.logprobs is not None:
            if len(chunk.logprobs) != len(chunk.token_ids):
                raise EngineError("it sent a token without its logprobs")
            logprobs = chunk.logprobs[place]
        self._context.emit(Token(self.index, token_id, self.output.push(token_id), logprobs))
        if self._rules:
            self._rules.advance(token_id)

    def _report_prompt(self, scores: list[Logprobs] | None = None) -> None:
        if self._prompt not in self._context.prefilled:
            self._context.prefilled.add(self._prompt)
            self._context.emit(Prefilled(self._prompt, self._cached_tokens, scores))
            self._cached_tokens = 0
        self._prompt_read.set()
