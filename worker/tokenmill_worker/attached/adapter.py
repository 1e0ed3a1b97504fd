"""What the attached engine asks of an adapter. Token ids go in, and token ids come out."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from tokenmill.events import Logprobs
from tokenmill.logprobs import LOWEST_LOGPROB, UNKNOWN_RANK
from tokenmill.tokenizer import Tokenizer
from tokenmill_worker.attached.client import EngineClient, Refusal

# Above the widest gap that two biases and a model's logits can make, and still exact in float32.
_LIFT = 300.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One request to an engine, for the next tokens of one choice.

    An adapter sends every field, neutral or not, since each engine has defaults of its own.
    """

    prompt: Sequence[int]
    """With the choice's output so far."""
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """Below 2**31."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: Sequence[int] = ()
    """If there are any, no other token may be drawn."""
    grammar: str | None = None
    """A job's, from its start. An adapter may leave it out, since every token is checked."""
    ignore_eos: bool = False
    """An engine may stop all the same, and is then called again."""
    logprobs: int | None = None
    salt: str = ""
    """Hex digits. Calls share cached prefixes only if it is equal."""

    @property
    def has_changing_lift(self) -> bool:
        """A bias that stands in for `allowed` holds for one token, if a penalty scales it."""
        return bool(self.allowed) and self.repetition_penalty != 1


class Chunk(NamedTuple):
    """What an engine has just sent. A call's chunks hold every id, the one that stops it too."""

    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs] = ()
    """One for each id, if the call asks."""
    cached_tokens: int | None = None
    """Of the call's prompt, in whichever chunks the engine says it."""
    is_last: bool = False
    """The engine has stopped by itself. A chunk with `cached_tokens` alone may yet follow."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    version: str
    context_length: int | None
    """The most tokens that a prompt and its reply may have together."""
    max_sequences: int | None
    cache_tokens: int | None


class Adapter(ABC):
    """Its methods raise EngineError."""

    max_allowed: ClassVar[int] = 2**31
    """The most ids in a call's `allowed`, and below in its `bias`."""
    max_bias: ClassVar[int] = 2**31
    penalises_prompt: ClassVar[bool] = False
    """Whether the presence and frequency penalties count the prompt's tokens too."""
    scales_bias: ClassVar[bool] = True
    """Whether the repetition penalty divides a logit after its bias has been added."""
    shares_prefixes: ClassVar[bool] = True
    """Whether sequences that begin alike hold those tokens in the KV cache only once."""
    advice: ClassVar[Mapping[str, str]] = {}
    """How to start the engine so that it has a use that it was found to lack."""

    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self.client = client
        self._tokenizer = tokenizer

    @abstractmethod
    async def identify(self) -> str:
        """Names the engine's model, if the engine is ready. It may be called every second."""

    @abstractmethod
    async def describe(self) -> Description: ...

    @abstractmethod
    async def count_requests(self) -> int | None:
        """Those that the engine is running now, if it says."""

    @abstractmethod
    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """By the engine's own tokenizer."""

    @abstractmethod
    def generate(self, call: Call) -> AsyncGenerator[Chunk]:
        """It may end before `max_tokens`, but not before the first token."""

    async def progress(self) -> object:
        """Something that changes as the engine works, from one that may work and send nothing."""
        return None

    async def score(self, call: Call) -> list[Logprobs]:
        """The raw logprobs of the prompt's tokens after the first."""
        raise Refusal("it gives no logprobs of a prompt")

    def _bias_with_allowed(self, call: Call) -> Mapping[int, float]:
        """For an engine that has no list of allowed ids: lifts them above all the others."""
        if not call.allowed:
            return call.bias
        is_scaled = self.scales_bias and call.repetition_penalty != 1
        scaled = frozenset(call.prompt if is_scaled else ())
        # A frequency penalty has no bound but the number of times that a token occurs.
        most = max(Counter(call.prompt).values()) + call.max_tokens if call.frequency_penalty else 0
        lift = _LIFT + most * abs(call.frequency_penalty)
        return {
            each: call.bias.get(each, 0) + lift * (call.repetition_penalty if each in scaled else 1)
            for each in call.allowed
        }


def make_logprobs(
    logprob: float | None,
    alternatives: Iterable[tuple[int, float | None]],
    count: int,
    rank: int | None = None,
) -> Logprobs:
    """From an engine's values for one position. None is minus infinity, which JSON lacks."""
    own = _finite(logprob)
    ranked = sorted((-_finite(value), token_id) for token_id, value in alternatives)[:count]
    values = [-value for value, _ in ranked]
    rank = rank or (values.index(own) + 1 if own in values else UNKNOWN_RANK)
    return Logprobs(own, rank, [token_id for _, token_id in ranked], values)


def _finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
