"""rq's queues and workers: one queue for each chore, and workers on threads of this process.

Forking for each job would cost more than most chores do, and would lose the loaded tokenizers.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeAlias

from redis import Redis, RedisError
from rq import Queue, SimpleWorker
from rq.exceptions import DequeueTimeout
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import TimerDeathPenalty
from rq.worker import WorkerStatus

from tokenmill_api.chores.runner import ChoreRunner, OpenRunner, RunningChores
from tokenmill_api.ledger.agenda import Chore, ChoreLease

logger = logging.getLogger(__name__)

RunChore: TypeAlias = Callable[[ChoreLease], None]
"""Blocks until the chore has run."""

_RETRY_SECONDS = 1.0
_REUSE_SECONDS = 0.5
# rq waits on a queue for 15 seconds less than this, and then sends a heartbeat.
_WORKER_SECONDS = 20
_MAINTENANCE_SECONDS = 300
# A job is only an offer, which the agenda repeats.
_JOB_SECONDS = 60
_NO_TIME_LIMIT = -1  # a chore has its lease instead

_on_this_thread: ContextVar[RunChore] = ContextVar("run_chore")


def run_chore(chore: str, subject: str, lease: str) -> None:
    """The function of every rq job."""
    _on_this_thread.get()(ChoreLease(Chore(chore), subject, lease))


@contextmanager
def own_event_loop(open_runner: OpenRunner, running: RunningChores) -> Iterator[RunChore]:
    """For one worker's thread. Only chores that follow each other closely share connections.

    The loop stands still between chores, so it would not notice that one had been closed.
    """
    loop, resources = asyncio.Runner(), AsyncExitStack()
    runner: ChoreRunner | None = None
    last_used = 0.0

    async def run(offered: ChoreLease) -> None:
        nonlocal runner, last_used
        if runner is None or time.monotonic() - last_used > _REUSE_SECONDS:
            await resources.aclose()
            runner = await resources.enter_async_context(open_runner())
        await runner.run(offered, running)
        last_used = time.monotonic()

    try:
        yield lambda offered: loop.run(run(offered))
    finally:
        loop.run(resources.aclose())
        loop.close()


class _ChoreJob(Job):
    @property
    def func(self) -> Callable[..., None]:
        """Not the one that its record names, or whoever can write to the store could run code."""
        return run_chore


class _ThreadWorker(SimpleWorker):
    death_penalty_class = TimerDeathPenalty  # the default needs the main thread's signals


class RqWorkers:
    def __init__(
        self,
        connection: Redis,
        sizes: Mapping[Chore, int],
        equip_thread: Callable[[], AbstractContextManager[RunChore]],
    ) -> None:
        """`equip_thread` is entered once on each worker's thread."""
        self._connection = connection
        self._sizes = sizes
        self._equip_thread = equip_thread
        self._queues = {
            chore: Queue(
                f"tokenmill-{chore}",
                connection,
                serializer=JSONSerializer,
                death_penalty_class=TimerDeathPenalty,
            )
            for chore in sizes
        }
        self._workers: set[SimpleWorker] = set()
        self._stopping = threading.Event()

    def start(self) -> None:
        # In an outage rq would log a traceback for each job whose end it cannot record.
        for name in ("rq.worker", "rq.job"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        for chore, queue in self._queues.items():
            for _ in range(self._sizes[chore]):
                threading.Thread(target=self._work, args=(queue,), daemon=True).start()

    def offer(self, turn: ChoreLease) -> None:
        """Blocks."""
        self._queues[turn.chore].enqueue(
            run_chore,
            args=(turn.chore, turn.subject, turn.lease),
            description=f"{turn.chore} {turn.subject}",
            job_timeout=_NO_TIME_LIMIT,
            ttl=_JOB_SECONDS,
            result_ttl=0,
            failure_ttl=_JOB_SECONDS,
        )

    def stop(self) -> None:
        """Blocks. A thread that is waiting on its queue ends with the process."""
        self._stopping.set()
        with suppress(RedisError):
            for worker in self._workers.copy():
                worker.register_death()

    def _work(self, queue: Queue) -> None:
        """Takes the place of `Worker.work`, which handles signals and so needs the main thread."""
        with self._equip_thread() as run:
            _on_this_thread.set(run)
            worker = None
            while not self._stopping.is_set():
                try:
                    worker = worker or self._register_worker(queue)
                    _execute_next_job(worker, queue)
                except Exception as error:
                    if not isinstance(error, RedisError):  # the dispatcher reports an outage
                        logger.exception("the rq worker of %s failed, and goes on", queue.name)
                    self._stopping.wait(_RETRY_SECONDS)

    def _register_worker(self, queue: Queue) -> SimpleWorker:
        worker: SimpleWorker = _ThreadWorker(
            [queue],
            connection=self._connection,
            job_class=_ChoreJob,
            serializer=JSONSerializer,
            worker_ttl=_WORKER_SECONDS,
            maintenance_interval=_MAINTENANCE_SECONDS,
        )
        worker.register_birth()
        self._workers.add(worker)
        worker.set_state(WorkerStatus.IDLE)
        return worker


def _execute_next_job(worker: SimpleWorker, queue: Queue) -> None:
    worker.check_for_suspension(burst=False)
    worker.heartbeat()
    if worker.should_run_maintenance_tasks:
        worker.clean_registries()
    with suppress(DequeueTimeout):
        if taken := Queue.dequeue_any(
            [queue],
            worker.dequeue_timeout,
            connection=worker.connection,
            job_class=worker.job_class,
            serializer=worker.serializer,
            death_penalty_class=worker.death_penalty_class,
        ):
            worker.execute_job(*taken)
