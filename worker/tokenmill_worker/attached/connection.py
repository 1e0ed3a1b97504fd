"""Brings an attached engine up: waits for the server, checks it, and sizes the worker to it."""

import asyncio
import hashlib
import logging
import re
import shlex
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from tokenmill.catalog import ModelCard, open_model, split_model
from tokenmill.engines import check_can_pool, refusals_of, task_flags
from tokenmill.errors import StartupError
from tokenmill.findings import Finding
from tokenmill.settings import EngineSettings, WorkerSettings
from tokenmill_worker.attached.adapter import Adapter, Description
from tokenmill_worker.attached.adapters.registry import ADAPTERS, POOLING_ADAPTERS
from tokenmill_worker.attached.checks import Checks
from tokenmill_worker.attached.client import EngineClient, EngineError
from tokenmill_worker.attached.contract import Contract
from tokenmill_worker.attached.engine import AttachedEngine
from tokenmill_worker.attached.monitor import Monitor
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter
from tokenmill_worker.attached.pooling.contract import PoolingContract
from tokenmill_worker.attached.pooling.engine import AttachedPoolingEngine
from tokenmill_worker.attached.process import EngineProcess
from tokenmill_worker.interface import Capacity, RemoteEngine
from tokenmill_worker.sampling.structured import GrammarCompiler

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 10.0
_PROGRESS_SECONDS = 30.0
# One call may wait its turn in an engine that is sound, and hanging up would lose its place.
_STALLS_FOR_ONE_CALL = 5
_DEFAULT_SEQUENCES = 256
_CAUSE = re.compile(r"error|fail|fatal|cannot|invalid|out of memory", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Examination:
    model: str
    """As the engine names it."""
    description: Description
    findings: list[Finding]
    lacks: dict[str, str]

    @property
    def weights(self) -> str:
        """The engine's weights are out of reach, so their name stands for them, less its folder."""
        return hashlib.sha256(self.model.rstrip("/").rpartition("/")[2].encode()).hexdigest()[:16]


class Connection:
    """Its methods block, while their work is done on the engine's event loop."""

    def __init__(
        self,
        settings: EngineSettings,
        card: ModelCard,
        process: EngineProcess | None,
        stall_seconds: float,
    ) -> None:
        self._stall_seconds = stall_seconds
        self._settings = settings
        self._card = card
        self._process = process
        self._url = process.url if process else settings.engine_url or ""
        self.name = f"{settings.engine} at {self._url}"
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()
        self._adapter = self._run(self._make_adapter())

    def close(self) -> None:
        self._run(self._hang_up())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def examine(self, wait_seconds: float) -> Examination:
        """Raises StartupError if the engine does not come, or is not of its kind."""
        return self._run(self._examine(wait_seconds))

    def attach(
        self, found: Examination, settings: WorkerSettings, grammars: GrammarCompiler | None
    ) -> RemoteEngine:
        """Only a model that generates needs `grammars`."""

        async def attach() -> RemoteEngine:
            limits = {
                "silence_seconds": settings.lease_seconds,
                "stall_seconds": settings.stall_seconds,
            }
            monitor = Monitor(self._adapter, found.model, **limits)
            if self._card.pooler:
                card = replace(self._card, context_length=_context(found, settings, self._card))
                return AttachedPoolingEngine(self._pooling(), monitor, card, settings.max_batch)
            assert grammars
            capacity = _capacity(found, settings, self._card)
            return AttachedEngine(self._adapter, monitor, self._card, grammars, capacity)

        if self._process:
            self._process.is_quiet = True
        return self._run(attach())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _make_adapter(self) -> Adapter:
        client = EngineClient(
            self._url, self._settings.engine_api_key, _STALLS_FOR_ONE_CALL * self._stall_seconds
        )
        return ADAPTERS[self._settings.engine](client, self._card.tokenizer)

    def _pooling(self) -> PoolingAdapter:
        return POOLING_ADAPTERS[self._settings.engine](self._adapter.client, self._card)

    def _contract(self, context_length: int) -> Checks:
        common = self._adapter, self._card, context_length, self._stall_seconds
        if self._card.pooler:
            flags = task_flags(self._settings.engine, self._card.pooler)
            return PoolingContract(*common, pooling=self._pooling(), flags=shlex.join(flags))
        return Contract(*common)

    async def _hang_up(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._adapter.client.close()

    async def _examine(self, wait_seconds: float) -> Examination:
        """An engine that goes away in the middle of its checks has not failed them.

        It may be back before it is missed, so checks whose connections broke get a second run.
        """
        client, may_repeat = self._adapter.client, True
        while True:
            model, description = await self._wait(wait_seconds)
            num_broken = client.num_broken
            contract = self._contract(description.context_length or self._card.context_length)
            summary = f"{self.name}, version {description.version or 'unknown'}, with {model}"
            findings = [Finding("engine", "ok", summary), *await contract.check()]
            if self._card.pooler:
                description = replace(description, context_length=contract.context_length)
            with suppress(EngineError, TimeoutError):
                if any(finding.verdict == "FAILED" for finding in findings):
                    await asyncio.wait_for(self._adapter.identify(), _ANSWER_SECONDS)
                    if may_repeat and client.num_broken > num_broken:
                        may_repeat = False
                        continue
                return Examination(model, description, findings, contract.lacks)

    async def _wait(self, seconds: float) -> tuple[str, Description]:
        began = logged_at = time.monotonic()
        is_first = True
        while True:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return await self._adapter.identify(), await self._adapter.describe()
            except EngineError as error:
                self._give_up_if_hopeless(error)
                cause = str(error)
            except TimeoutError:
                cause = "it does not answer"
            if self._process and self._process.has_ended:
                raise StartupError(f"the engine did not start: {last_words(self._process.stop())}")
            if (now := time.monotonic()) - began >= seconds:
                limit = f" after {seconds:g} s (--engine-start-seconds)" if seconds else ""
                raise StartupError(f"{self.name} is not ready{limit}: {cause}")
            if is_first or now - logged_at >= _PROGRESS_SECONDS:
                logger.info("waiting for %s: %s", self.name, cause)
                is_first, logged_at = False, now
            await asyncio.sleep(_POLL_SECONDS)

    def _give_up_if_hopeless(self, error: EngineError) -> None:
        if error.status in (401, 403):
            key = "refuses the key in" if self._settings.engine_api_key else "needs a key in"
            raise StartupError(f"{self.name} {key} TOKENMILL_ENGINE_API_KEY")
        if error.status and error.status < 500 and error.status != 429:
            raise StartupError(f"{self._url} does not answer as {self._settings.engine}: {error}")


def examine_engine(settings: EngineSettings) -> list[Finding]:
    """For `tokenmill doctor`, which waits only for an engine that it has started."""
    card = open_model(settings.model)
    try:
        check_can_pool(settings.engine, card)
    except StartupError as error:
        return [Finding("model", "FAILED", str(error))]
    stall_seconds = WorkerSettings.model_fields["stall_seconds"].default
    with (
        own_engine(settings, card) as process,
        closing(Connection(settings, card, process, stall_seconds)) as connection,
    ):
        try:
            wait_seconds = settings.engine_start_seconds if process else 0
            found = connection.examine(wait_seconds)
        except StartupError as error:
            return [Finding("engine", "FAILED", str(error))]
    if card.pooler:
        return found.findings
    stated = found.description
    sizes = {
        "sequences": stated.max_sequences,
        "tokens of cache": stated.cache_tokens,
        "tokens of context": stated.context_length,
    }
    capacity = ", ".join(f"{size} {unit}" for unit, size in sizes.items() if size)
    refused = sorted(refusals_of(settings.engine, found.lacks))
    return [
        *found.findings,
        Finding("capacity", "ok", f"it states {capacity or 'none'}"),
        Finding("refused", "ok", ", ".join(refused)),
    ]


@contextmanager
def own_engine(settings: EngineSettings, card: ModelCard) -> Iterator[EngineProcess | None]:
    """Runs --engine-command, if there is one."""
    if not settings.engine_command:
        yield None
        return
    source = split_model(settings.model)[1]
    model, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    values = {"model": model, "revision": revision or "main"}
    flags = shlex.join(task_flags(settings.engine, card.pooler))
    command = settings.engine_command.replace("{task_flags}", flags)
    process = EngineProcess(command, values, settings.engine_api_key)
    try:
        yield process
    finally:
        process.stop()


def last_words(lines: list[str]) -> str:
    """How an engine ended, with the last line that looks like the cause."""
    *earlier, ending = lines or ["it wrote nothing"]
    causes = [line for line in earlier if _CAUSE.search(line)] or earlier
    return ": ".join([ending, *causes[-1:]])


def _context(found: Examination, settings: WorkerSettings, card: ModelCard) -> int:
    limits = card.context_length, found.description.context_length, settings.max_model_len
    return min(filter(None, limits))


def _capacity(found: Examination, settings: WorkerSettings, card: ModelCard) -> Capacity:
    stated, context_length = found.description, _context(found, settings, card)
    sequences = settings.max_batch or stated.max_sequences or _DEFAULT_SEQUENCES
    tokens = settings.kv_cache_tokens or stated.cache_tokens or sequences * context_length
    return Capacity(
        sequences, tokens, context_length, (), refusals_of(settings.engine, found.lacks)
    )
