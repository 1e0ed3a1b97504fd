"""Proves on the live engine what generating relies on, and finds what it has to refuse."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import replace

from tokenmill.catalog import ModelCard
from tokenmill.findings import Finding
from tokenmill_worker.attached.adapter import Adapter, Call
from tokenmill_worker.attached.checks import Breach, Checks
from tokenmill_worker.attached.correction import first_token

_LONG_REPLY = 8192
_ABORT_SECONDS = 5.0
_BUSY_ABORT_SECONDS = 0.5
_POLL_SECONDS = 0.02
_ROUNDING = 0.25  # of a logprob, between two batches in bfloat16


class Contract(Checks):
    def __init__(
        self, adapter: Adapter, card: ModelCard, context_length: int, seconds: float
    ) -> None:
        super().__init__(adapter, card, context_length, seconds)
        prompt = card.tokenizer.encode("Once upon a time,", add_special_tokens=True)
        self._call = Call(prompt=prompt, max_tokens=1)
        self._unlikely = card.tokenizer.encode("z", add_special_tokens=False)[-1]
        self._long_reply = min(context_length - len(prompt), _LONG_REPLY)

    async def _check_task(self) -> list[Finding]:
        bias_uses = "logit_bias", "presence_penalty", "frequency_penalty"
        checks = [
            self._run("split characters", self._split_ids),
            self._run("stop token", self._stop_id),
            self._run("logprobs", self._logprobs, "logprobs"),
            self._run("logit bias", self._bias, *bias_uses),
            self._run("min-p", self._min_p, "min_p"),
        ]
        if "seed" in self._adapter.advice:  # the other engines cannot be started without seeds
            checks.append(self._run("seeds", self._seeds, "seed"))
        return [*await asyncio.gather(*checks), await self._run("abort", self._abort)]

    async def _split_ids(self) -> str:
        """A call may end with a character's first byte, and begin with a later one."""
        for part in filter(None, map(self._card.tokenizer.id_of, (b"\xf0", b"\x9f"))):
            drawn = await self._draw(replace(self._call, max_tokens=2, allowed=[part]))
            if drawn != [part] * 2:
                raise Breach(f"it sent the ids {drawn} for {[part] * 2}, each part of a character")
        return "their ids arrive"

    async def _stop_id(self) -> str:
        for eos in sorted(self._card.eos_token_ids)[:1]:
            drawn = await self._draw(replace(self._call, max_tokens=2, allowed=[eos]))
            if drawn[:1] != [eos]:
                raise Breach(f"it sent the ids {drawn} for the stop token, {eos}")
        return "its id arrives"

    async def _logprobs(self) -> str | Finding:
        call = replace(self._call, logprobs=2)
        forced = replace(call, allowed=[self._unlikely], temperature=2.0)
        plain = await first_token(self._adapter, call)
        if not plain.logprobs or len(plain.logprobs[0].top_ids) != 2:
            raise Breach("it sent no logprobs")
        best, reshaped = plain.logprobs[0], (await first_token(self._adapter, forced)).logprobs
        if reshaped and abs(reshaped[0].top_logprobs[0] - best.top_logprobs[0]) < _ROUNDING:
            return "they come with ids, and are the model's own"
        reason = "it takes them after temperature, penalties and masks"
        return self._refuse("logprobs", reason, "logprobs:reshaped")

    async def _bias(self) -> str:
        if await self._draw(replace(self._call, bias={self._unlikely: 100.0})) != [self._unlikely]:
            raise Breach("it ignores a logit bias")
        return "it is applied"

    async def _min_p(self) -> str:
        await self._draw(replace(self._call, temperature=1.0, min_p=0.5))
        return "it is taken"

    async def _seeds(self) -> str:
        """Two of three, since rounding can tip one draw."""
        letters = "abcdefghijklmnop"
        allowed = {self._card.tokenizer.encode(c, add_special_tokens=False)[-1] for c in letters}
        call = replace(self._call, max_tokens=8, temperature=2.0, seed=1, allowed=sorted(allowed))
        if len({tuple(await self._draw(call)) for _ in range(3)}) == 3:
            raise Breach("it ignores a seed")
        return "a seed repeats its draws"

    async def _abort(self) -> str | Finding:
        call = replace(self._call, max_tokens=self._long_reply, allowed=[self._unlikely])
        async with aclosing(self._adapter.generate(call)) as chunks:
            async for chunk in chunks:
                if chunk.token_ids:
                    break
            before = most = await self._adapter.count_requests()
        if not before or not most:
            return Finding("abort", "warning", "not proven: it does not show its running requests")
        since = time.monotonic()
        while time.monotonic() - since < (_ABORT_SECONDS if most == 1 else _BUSY_ABORT_SECONDS):
            if (count := await self._adapter.count_requests() or 0) < before:
                return "hanging up ends a request"
            most = max(most, count)
            await asyncio.sleep(_POLL_SECONDS)
        if most > 1:
            return Finding("abort", "warning", "not proven: it is busy with other requests")
        raise Breach(f"a request still ran {_ABORT_SECONDS:g} s after its client had hung up")

    async def _draw(self, call: Call) -> list[int]:
        async with aclosing(self._adapter.generate(call)) as chunks:
            return [token_id async for chunk in chunks for token_id in chunk.token_ids]
