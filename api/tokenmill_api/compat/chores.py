"""Release 1's chores, which all ran on their caller's event loop."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from redis import Redis

from tokenmill_api.chores.dispatcher import ChoreDispatcher
from tokenmill_api.chores.rq_workers import RqWorkers, logger
from tokenmill_api.chores.runner import ChoreRunner, Duty, RunningChores
from tokenmill_api.ledger.agenda import Agenda, Chore, ChoreLease

__all__ = ["Crew", "Dispatcher", "logger"]


class Crew(RqWorkers):
    def __init__(
        self, connection: Redis, sizes: Mapping[Chore, int], run_turn: Callable[[ChoreLease], None]
    ) -> None:
        super().__init__(connection, sizes, lambda: nullcontext(run_turn))


@dataclass(frozen=True)
class _RunnerOnLoop(ChoreRunner):
    loop: asyncio.AbstractEventLoop

    async def run(self, offered: ChoreLease, running: RunningChores) -> None:
        work = super().run(offered, running)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))


class Dispatcher(ChoreDispatcher):
    def __init__(self, agenda: Agenda, connection: Redis, duties: Mapping[Chore, Duty]) -> None:
        runner = _RunnerOnLoop(agenda, duties, asyncio.get_running_loop())
        super().__init__(runner, connection, lambda: nullcontext(runner))
