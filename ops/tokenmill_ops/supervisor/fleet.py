"""The supervisor's loop: start in order, keep everything running, and stop in reverse."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from tokenmill.broker.fleet import read_pool
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill_ops.store import EmbeddedStore
from tokenmill_ops.supervisor.child import Child, Service, stop_together
from tokenmill_ops.supervisor.environment import variables_for
from tokenmill_ops.supervisor.following import ModelFollower
from tokenmill_ops.supervisor.placement import move_to_cores, share_cores
from tokenmill_ops.supervisor.pool import WorkerPool

_TEND_SECONDS = 0.1
_OBSERVE_SECONDS = 0.2
_PROGRESS_SECONDS = 10.0
_READY_TIMEOUT = aiohttp.ClientTimeout(total=2)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Plan:
    redis_url: str
    embedded_store: EmbeddedStore | None
    services: Sequence[Service]
    """The front end, and whatever else runs once beside it."""
    url: str
    """The front end's."""
    pools: Sequence[WorkerPool]
    """Of the models that the flags name."""
    cores: Sequence[int]
    """To share among the workers. Empty leaves them unpinned."""
    compiles_kernels: bool = True
    """False for attached engines, whose start is slow for reasons of their own."""
    follower: ModelFollower | None = None
    """Has the pools that run in place of `pools`, as an admin adds and removes models."""


async def run_fleet(plan: Plan, on_ready: Callable[[], None]) -> None:
    """Runs until a signal. Raises StartupError if a process cannot start. Leaves none behind."""
    fleet = _Fleet(plan)
    running = asyncio.create_task(fleet.run(on_ready))

    def on_signal(number: signal.Signals) -> None:
        if not running.done():
            logger.info("stopping; press Ctrl-C again to kill")
            running.cancel()
        elif number == signal.SIGINT:
            fleet.kill()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        with suppress(asyncio.CancelledError):
            await running
    finally:
        await fleet.stop()


class _Fleet:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stores = [Child(_store_service(plan.embedded_store))] if plan.embedded_store else []
        self._services = [Child(service) for service in plan.services]

    async def run(self, on_ready: Callable[[], None]) -> None:
        await self._start_store()
        # Separate tasks, so that a store that hangs never delays a restart.
        jobs = (self._keep_running(), self._keep_observing(), self._announce(on_ready))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def stop(self) -> None:
        """Workers go first, so that they can hand their jobs back to the store."""
        for children in (self._workers(), self._services, self._stores):
            await stop_together(children)

    def kill(self) -> None:
        for child in self._children():
            child.kill()

    @property
    def _pools(self) -> Sequence[WorkerPool]:
        return self._plan.follower.pools if self._plan.follower else self._plan.pools

    def _workers(self) -> list[Child]:
        return [child for pool in self._pools for child in pool.children]

    def _children(self) -> list[Child]:
        return [*self._stores, *self._services, *self._workers()]

    async def _start_store(self) -> None:
        if embedded := self._plan.embedded_store:
            (child,) = self._stores
            while not embedded.is_ready():
                child.tend()
                await asyncio.sleep(0.02)
            child.is_proven = True

    async def _keep_running(self) -> None:
        while True:
            for pool in self._pools:
                pool.resize()
            self._share_cores()
            for child in self._children():
                child.tend()
            await asyncio.sleep(_TEND_SECONDS)

    def _share_cores(self) -> None:
        workers = [
            child
            for pool in self._pools
            for child in pool.active
            if not (_suits_any_share(child) and child in pool.failing)
        ]
        for child, cores in zip(workers, share_cores(self._plan.cores, len(workers)), strict=True):
            fits = _suits_any_share(child) or len(cores) >= len(child.cores)
            if child.pid is None:
                child.cores = cores
            elif fits and cores != list(child.cores):
                child.cores = cores
                move_to_cores(child.pid, cores)

    async def _keep_observing(self) -> None:
        async with Store(self._plan.redis_url) as store:
            while True:
                with suppress(StoreUnavailable):  # the pools keep their sizes until it is back
                    if self._plan.follower:
                        await self._plan.follower.follow(store)
                    for pool in self._pools:
                        pool.observe(await read_pool(store, pool.pool))
                await asyncio.sleep(_OBSERVE_SECONDS)

    async def _announce(self, on_ready: Callable[[], None]) -> None:
        started_at = reported_at = time.monotonic()
        async with aiohttp.ClientSession(timeout=_READY_TIMEOUT) as session:
            while awaited := await self._not_yet_ready(session):
                if (now := time.monotonic()) - reported_at >= _PROGRESS_SECONDS:
                    logger.info("after %.0f s, still waiting for %s", now - started_at, awaited)
                    if reported_at == started_at and self._plan.compiles_kernels:
                        logger.info("the first start compiles the kernels; later ones are quicker")
                    reported_at = now
                await asyncio.sleep(_TEND_SECONDS)
        if len(self._pools) > 1:  # one model that cannot run must not take the others down
            for pool in self._pools:
                pool.forgive_failures()
        on_ready()

    async def _not_yet_ready(self, session: aiohttp.ClientSession) -> str:
        if not all(child.is_proven for child in self._services):
            if not await _is_ready(session, self._plan.url):
                return "the front end"
            for child in self._services:
                child.is_proven = True
        if self._plan.follower and not self._plan.follower.has_begun:
            return "the store's list of models"
        return ", ".join(
            f"{pool.model} ({pool.num_serving} of {pool.policy.min_workers} workers loaded)"
            for pool in self._pools
            if pool.is_starting
        )


def _suits_any_share(worker: Child) -> bool:
    """Any other has a thread for each core that it started on, and on fewer they would spin."""
    return "GOMP_SPINCOUNT" in worker.service.variables


def _store_service(store: EmbeddedStore) -> Service:
    return Service(
        "the store",
        store.command,
        # The server refuses to start under a locale that is missing.
        variables=variables_for((), {"LC_ALL": "C"}),
        inherited_descriptors=[store.lock_descriptor],
        log=store.folder / "store.log",
        explain_exit=store.explain_exit,
    )


async def _is_ready(session: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with session.get(f"{url}/ready") as response:
            return response.status == 200
    except (aiohttp.ClientError, TimeoutError):
        return False
