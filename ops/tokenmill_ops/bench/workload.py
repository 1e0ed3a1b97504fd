"""What a benchmark asks for, and how fast it asks."""

import itertools
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Prompt = list[int] | str

# Ordinary tokens in every common vocabulary: special ones sit at the two ends.
_TOKEN_IDS = range(1_000, 30_000)
# Each is one token in common vocabularies, so a text prompt comes close to its stated length.
_WORDS = (
    *("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school"),
    *("state", "family", "group", "country", "problem", "hand", "part", "place", "case", "week"),
    *("system", "work", "number", "night", "point", "home", "water", "room", "area", "money"),
)


@dataclass(frozen=True, slots=True)
class Workload:
    endpoint: Literal["completions", "chat"] = "completions"
    prompt_tokens: int = 128
    output_tokens: int = 64
    logprobs: int | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    """Merged into each request. None removes a field."""

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.endpoint == "chat" else "/v1/completions"

    def body(self, model: str, prompt: Prompt) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": self.output_tokens,
            "ignore_eos": True,
            "temperature": 0.8,
            "top_p": 0.95,
            "top_k": 40,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.endpoint == "completions":
            body |= {"prompt": prompt, "logprobs": self.logprobs}
        else:
            body["messages"] = [{"role": "user", "content": prompt}]
            if self.logprobs is not None:
                body |= {"logprobs": True, "top_logprobs": self.logprobs}
        body |= self.extra_body
        return {name: value for name, value in body.items() if value is not None}


@dataclass(frozen=True, slots=True)
class Clients:
    """A closed loop: each client sends its next request when its last one ends."""

    count: int
    requests: int | None = None

    @property
    def num_requests(self) -> int:
        return self.requests or max(8, 2 * self.count)


@dataclass(frozen=True, slots=True)
class PoissonArrivals:
    """An open loop: requests arrive at random, however far behind the server is."""

    requests_per_second: float
    requests: int | None = None

    @property
    def num_requests(self) -> int:
        return self.requests or 64

    def offsets(self, generator: random.Random) -> list[float]:
        """Each request's arrival, in seconds after the first."""
        rate = self.requests_per_second
        pauses = (generator.expovariate(rate) for _ in range(self.num_requests - 1))
        return list(itertools.accumulate(pauses, initial=0.0))


Load = Clients | PoissonArrivals


def token_prompts(length: int, generator: random.Random) -> Iterator[Prompt]:
    """Prompts of exactly `length` ids. No first token repeats until all 29,000 have been used."""
    for first in itertools.cycle(generator.sample(_TOKEN_IDS, len(_TOKEN_IDS))):
        yield [first, *generator.choices(_TOKEN_IDS, k=length - 1)]


def text_prompts(length: int, generator: random.Random) -> Iterator[Prompt]:
    """Prompts of about `length` tokens, each opening with a made-up word of about four."""
    while True:
        opening = "".join(generator.choices(string.ascii_letters, k=6))
        yield " ".join([opening, *generator.choices(_WORDS, k=max(0, length - 4))])
