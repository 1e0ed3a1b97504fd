"""Proves on the live engine what embedding and reranking rely on, and finds its longest input."""

import asyncio
import itertools

import numpy as np

from tokenmill.catalog import ModelCard
from tokenmill.findings import Finding
from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.checks import Breach, Checks
from tokenmill_worker.attached.client import EngineError, Refusal
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter, TypedIds, Vector

# Each query with the document that answers it.
_SAMPLES = (
    ("What does a mill grind?", "A mill grinds wheat into flour."),
    ("Where do penguins live?", "Most penguins live in Antarctica."),
    ("Who wrote Hamlet?", "Shakespeare wrote Hamlet."),
)
# As a share of a vector's length, or of 1 for a score near 0: two batches of a quantised model.
_ROUNDING = 0.1
_UNIT_ROUNDING = 0.005
# Between the best score and the worst. A BERT whose GGUF file lacks its pooler has less.
_LEAST_SPREAD = 0.5


class PoolingContract(Checks):
    def __init__(
        self,
        adapter: Adapter,
        card: ModelCard,
        context_length: int,
        seconds: float,
        *,
        pooling: PoolingAdapter,
        flags: str,
    ) -> None:
        """`flags` are those that start the engine for this model."""
        super().__init__(adapter, card, min(context_length, card.context_length), seconds)
        self._pooling = pooling
        self._pooler = pooling.pooler
        self._flags = flags
        queries, documents = zip(*_SAMPLES, strict=True)
        is_paired = self._pooler.task == "rerank"
        pairs = itertools.product(queries, documents) if is_paired else _SAMPLES
        self._samples = [self._input(query, document) for query, document in pairs]
        self._raw: list[Vector] = []

    async def _check_task(self) -> list[Finding]:
        findings = [await self._run("task", self._task)]
        if findings[0].verdict == "FAILED":
            return findings
        findings.append(await self._run("batches", self._batches))
        if self._pooler.task == "embed":
            findings += [await self._run("norm", self._norm), *self._unstated_pooling()]
        else:
            findings.append(await self._run("scores", self._scores))
        return [*findings, await self._longest_input()]

    async def _task(self) -> str:
        try:
            await self._pooling.check_task()
            self._raw = await self._pooling.pool(self._samples)
        except EngineError as error:
            cause = str(error).rstrip(".")
            raise Breach(f"{cause}. Start it on {self._card.name}, with {self._flags}") from None
        if not np.isfinite(self._raw).all():
            raise Breach("it gives NaN or infinity")
        is_score = self._pooler.task == "rerank"
        return "it gives a score" if is_score else f"it gives {self._pooler.width} values"

    async def _batches(self) -> str:
        [alone], among = await self._pooling.pool(self._samples[-1:]), self._raw[-1]
        if not np.linalg.norm(alone - among) <= _ROUNDING * max(float(np.linalg.norm(alone)), 1):
            raise Breach("an input gives other values alone than beside others")
        return "an input gives the same alone and beside others"

    async def _norm(self) -> str:
        if self._pooler.normalizes:
            return "the worker normalises each vector, as the model does"
        if (abs(np.linalg.norm(self._raw, axis=1) - 1) < _UNIT_ROUNDING).all():
            raise Breach("it normalises vectors when asked not to, and the model does not")
        return "vectors keep their length, as the model's do"

    async def _scores(self) -> str | Finding:
        logits = np.reshape(self._raw, (len(_SAMPLES), -1))
        if self._pooler.activation != "Identity" and ((logits >= 0) & (logits <= 1)).all():
            raise Breach("it gives probabilities when asked for logits")
        is_ranked = logits.argmax(axis=1).tolist() == list(range(len(_SAMPLES)))
        if not is_ranked or np.ptp(logits) < _LEAST_SPREAD:
            doubt = "they fail to tell plain English samples apart. Is its classifier whole?"
            return Finding("scores", "warning", doubt)
        return "they rank the samples rightly"

    def _unstated_pooling(self) -> list[Finding]:
        if (self._card.folder / "modules.json").is_file():
            return []
        doubt = f"the model states none, so the engine takes its own unless it has {self._flags}"
        return [Finding("pooling", "warning", doubt)]

    async def _longest_input(self) -> Finding:
        subject, stated = "longest input", self.context_length
        taken, refused = max(len(each.token_ids) for each in self._samples), stated + 1
        # Long inputs are slow, so the likely limits go first: some engines keep room for a token.
        guesses = iter((stated, stated - 1))
        try:
            while refused - taken > 1:
                length = next(guesses, (taken + refused) // 2)
                taken, refused = (length, refused) if await self._takes(length) else (taken, length)
        except EngineError as error:
            return Finding(subject, "FAILED", f"at {length} tokens: {error}")
        except TimeoutError:
            advice = "Lower --max-model-len, or raise --stall-seconds"
            cause = f"no answer to {length} tokens in {self._seconds:g} s. {advice}"
            return Finding(subject, "FAILED", cause)
        self.context_length = min(taken, stated)
        if self.context_length == self._card.context_length:
            return Finding(subject, "ok", f"{self.context_length} tokens")
        limit = f"it takes {self.context_length} of the model's {self._card.context_length} tokens"
        return Finding(subject, "warning", f"{limit}. Raise its {self._pooling.context_flags}")

    async def _takes(self, length: int) -> bool:
        try:
            async with asyncio.timeout(self._seconds):
                await self._pooling.pool([self._input_of_length(length)])
        except Refusal:
            return False
        return True

    def _input(self, query: str, document: str) -> TypedIds:
        """A model that embeds reads only the document."""
        if self._pooler.task == "rerank":
            return self._pooling.join(self._encode(query), self._encode(document))
        return self._pooling.join(self._encode(document), [])

    def _input_of_length(self, length: int) -> TypedIds:
        word = self._encode("a a")[-1:]
        if self._pooler.task == "embed":
            return TypedIds(word * length, length)
        return self._pooling.join(word, word * (length - len(self._pooling.frame) - len(word)))

    def _encode(self, text: str) -> list[int]:
        return self._card.tokenizer.encode(text, add_special_tokens=False)
