"""Draws one request's tokens, by the rules of the engine that a stand-in follows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from harness.stand_ins.model import Logits, Model, log_softmax

_NEGLIGIBLE = -20.0  # below the best logit; leaving these out saves sorting the vocabulary


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """Where engines differ."""

    scales_bias: bool
    """The bias is added before the repetition penalty, and not after it."""
    repetition_counts_prompt: bool
    seeds_by_position: bool
    """A seeded draw depends on the context's length, and not on the output's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop_ids: frozenset[int]
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: Sequence[int] = ()
    matcher: LLMatcher | None = None
    counts_from: int | None = None
    """Where in the context the presence and frequency penalties start. None is the output."""


class Token(NamedTuple):
    id: int
    finish_reason: str | None
    raw: Logits
    """The model's logits under the grammar's mask."""
    adjusted: Logits
    """With the bias and the penalties too, but not the temperature."""


class Scores(NamedTuple):
    logprob: float
    rank: int
    top: dict[int, float]


def draw_tokens(model: Model, rules: Rules, sampling: Sampling) -> Iterator[Token]:
    context = list(sampling.prompt)
    for count in range(1, sampling.max_tokens + 1):
        raw = model.logits(context)
        if sampling.matcher:
            mask = np.frombuffer(sampling.matcher.compute_bitmask(), np.uint8)
            raw[np.unpackbits(mask, bitorder="little")[: len(raw)] == 0] = -np.inf
        adjusted = _adjust(raw, context, rules, sampling)
        token_id = _draw(adjusted, len(context) if rules.seeds_by_position else count, sampling)
        context.append(token_id)
        if token_id in sampling.stop_ids:
            yield Token(token_id, "stop", raw, adjusted)
            return
        if sampling.matcher:
            sampling.matcher.consume_token(token_id)
        yield Token(token_id, "length" if count == sampling.max_tokens else None, raw, adjusted)


def scores_of(logits: Logits, token_id: int, count: int) -> Scores:
    logprobs = log_softmax(logits)
    best = np.argpartition(-logprobs, count)[:count]
    top = {int(each): float(logprobs[each]) for each in best[np.argsort(-logprobs[best])]}
    return Scores(float(logprobs[token_id]), 1 + int((logits > logits[token_id]).sum()), top)


def _adjust(raw: Logits, context: list[int], rules: Rules, sampling: Sampling) -> Logits:
    logits, start = raw.copy(), len(sampling.prompt)
    if allowed := list(sampling.allowed):
        logits.fill(-np.inf)
        logits[allowed] = raw[allowed]
    biased, bias = list(sampling.bias), list(sampling.bias.values())
    if rules.scales_bias:
        logits[biased] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = list(set(context if rules.repetition_counts_prompt else context[start:]))
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counted = context[start if sampling.counts_from is None else sampling.counts_from :]
        ids, counts = np.unique(np.array(counted, np.int64), return_counts=True)
        logits[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if not rules.scales_bias:
        logits[biased] += bias
    return logits


def _draw(logits: Logits, step: int, sampling: Sampling) -> int:
    best = int(logits.argmax())
    if not sampling.temperature or logits[best] == -np.inf:
        return best
    scaled = (logits - logits[best]) / sampling.temperature
    ids = np.flatnonzero(scaled > _NEGLIGIBLE)
    ids = ids[np.argsort(-scaled[ids])][: sampling.top_k if sampling.top_k > 0 else None]
    weights = np.exp(scaled[ids])
    weights[weights < sampling.min_p] = 0
    weights[weights.cumsum() - weights >= sampling.top_p * weights.sum()] = 0
    random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, step])
    return int(random.choice(ids, p=weights / weights.sum()))
