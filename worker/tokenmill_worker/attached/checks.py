"""What the contracts of all tasks share: how a check is run, and the first one."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from tokenmill.catalog import ModelCard
from tokenmill.findings import Finding
from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.client import EngineError, Refusal

_SAMPLE_SIZE = 32


class Breach(Exception):
    """The engine has answered, and wrongly."""


class Checks(ABC):
    def __init__(
        self, adapter: Adapter, card: ModelCard, context_length: int, seconds: float
    ) -> None:
        """Each check may take `seconds`."""
        self.lacks: dict[str, str] = {}
        """The reason for each use that the engine was found to lack."""
        self.context_length = context_length
        """Lowered if the engine is found to take less."""
        self._adapter = adapter
        self._card = card
        self._seconds = seconds

    async def check(self) -> list[Finding]:
        """Nothing is computed from ids that may mean other things there."""
        first = await self._run("tokenizer", self._same_tokenizer)
        return [first] if first.verdict == "FAILED" else [first, *await self._check_task()]

    @abstractmethod
    async def _check_task(self) -> list[Finding]: ...

    async def _run(
        self, subject: str, check: Callable[[], Awaitable[str | Finding]], *uses: str
    ) -> Finding:
        """A check with `uses` is no part of the contract: if it fails, those are refused."""
        try:
            async with asyncio.timeout(self._seconds):
                result = await check()
        except (Breach, EngineError) as error:
            if uses and isinstance(error, Breach | Refusal):
                return self._refuse(subject, str(error), *uses)
            return Finding(subject, "FAILED", str(error))
        except TimeoutError:
            return Finding(subject, "FAILED", f"no answer in {self._seconds:g} s")
        return Finding(subject, "ok", result) if isinstance(result, str) else result

    def _refuse(self, subject: str, reason: str, *uses: str) -> Finding:
        advice = self._adapter.advice.get(uses[0])
        reason = reason.rstrip(".") + (f"; {advice}" if advice else "")
        self.lacks |= dict.fromkeys(uses, reason)
        return Finding(subject, "warning", f"{reason}. Requests that need this get a 400")

    async def _same_tokenizer(self) -> str:
        """Plain words from all over the vocabulary, since decoders differ on spaces and bytes."""
        tokenizer, size = self._card.tokenizer, self._card.vocab_size
        spans = (range(size * n // _SAMPLE_SIZE, size) for n in range(_SAMPLE_SIZE))
        words = (
            next((each for each in span if tokenizer.token_bytes(each).strip().isalpha()), None)
            for span in spans
        )
        token_ids = [each for each in words if each is not None]
        ours = b"".join(tokenizer.token_bytes(each).strip() for each in token_ids).decode()
        try:
            theirs = "".join((await self._adapter.detokenize(token_ids)).split())
        except EngineError as error:
            raise Breach(f"it cannot read the token ids of {self._card.name}: {error}") from None
        if theirs != ours:
            raise Breach(
                f"it reads as {theirs[:40]!r} the ids that are {ours[:40]!r} in {self._card.name}, "
                "so --model does not name the engine's model"
            )
        return f"{len(token_ids)} ids mean what they do in {self._card.name}"
