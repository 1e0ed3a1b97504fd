"""Turns a choice as it stands into the call for its next tokens.

An engine takes the output so far for part of the prompt. So whatever depends on where the output
began, such as a penalty, is put right here with a bias.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set

from tokenmill.jobs import Job
from tokenmill_worker.attached.adapter import Adapter, Call

_BAN = -100.0  # engines clamp a bias to this
# Large and odd, so that near seeds, choices and positions lead to different draws.
_SEED_STRIDES = (0x2545F491, 0x1B873593, 0x3C6EF373)


class CallMaker:
    """For one job."""

    def __init__(self, job: Job, adapter: Adapter, max_bias: int) -> None:
        self.max_bias = max_bias
        self.salt = hashlib.sha256(job.cache_scope).hexdigest()
        self._job = job
        self._params = job.params
        self._adapter = adapter

    def make(
        self,
        choice: int,
        output: list[int],
        max_tokens: int,
        *,
        banned: Iterable[int] = (),
        allowed: Sequence[int] = (),
        grammar: str | None = None,
        attempt: int = 0,
    ) -> Call:
        """Bans are left out where they do not fit. Each `attempt` at a position draws anew."""
        params, prompt = self._params, self._job.prompts[choice // self._params.n]
        steps = zip(_SEED_STRIDES, (choice, len(output), attempt), strict=True)
        seed = (params.seed + sum(stride * count for stride, count in steps)) % 2**31
        return Call(
            prompt=prompt + output,
            max_tokens=max_tokens,
            temperature=0.0 if params.is_greedy else params.temperature,
            top_k=0 if params.is_greedy else params.top_k,
            top_p=1.0 if params.is_greedy else params.top_p,
            min_p=0.0 if params.is_greedy else params.min_p,
            seed=None if params.is_seed_drawn or params.is_greedy else seed,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            bias=self._bias(prompt, output, banned, frozenset(allowed)),
            allowed=allowed,
            grammar=grammar,
            ignore_eos=params.ignore_eos,
            logprobs=params.logprobs,
            salt=self.salt,
        )

    def outdating(self, choice: int, output: list[int]) -> Set[int]:
        """The tokens whose bias stands in for a presence penalty only until they are drawn."""
        if not self._params.presence_penalty:
            return frozenset()
        if self._adapter.penalises_prompt:
            return set(self._job.prompts[choice // self._params.n]).difference(output)
        return set(output)

    def _bias(
        self, prompt: list[int], output: list[int], banned: Iterable[int], allowed: Collection[int]
    ) -> dict[int, float]:
        """Over the engine's limit, the client's own entries stay, and then the largest."""
        own = self._params.logit_bias
        bias = dict(own)
        for token_id, amends in self._penalty_amends(prompt, output).items():
            bias[token_id] = bias.get(token_id, 0.0) + amends
        bias |= dict.fromkeys(banned, _BAN)
        kept = [token_id for token_id in bias if not allowed or token_id in allowed]
        if len(kept) > self.max_bias:
            kept.sort(key=lambda token_id: (token_id not in own, -abs(bias[token_id])))
        return {token_id: bias[token_id] for token_id in kept[: self.max_bias]}

    def _penalty_amends(self, prompt: list[int], output: list[int]) -> dict[int, float]:
        """What the job's penalties add to a logit, less what the engine's will."""
        frequency, presence = self._params.frequency_penalty, self._params.presence_penalty
        if not (frequency or presence):
            return {}
        scale = self._params.repetition_penalty if self._adapter.scales_bias else 1.0
        used = Counter(output)
        if self._adapter.penalises_prompt:
            return {
                token_id: scale * (count * frequency + presence * (token_id not in used))
                for token_id, count in Counter(prompt).items()
            }
        return {each: -scale * (count * frequency + presence) for each, count in used.items()}
