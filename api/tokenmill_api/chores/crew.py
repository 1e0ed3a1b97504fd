"""rq's queues and workers: one queue for each chore, and workers on threads of this process.

Forking for each job would cost more than most chores do, and would lose the loaded tokenizers.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from redis import Redis, RedisError
from rq import Queue, SimpleWorker
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import BaseDeathPenalty

from tokenmill_api.ledger.agenda import Chore, ChoreLease

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0
# rq waits on a queue for 15 seconds less than this, and then sends a heartbeat.
_WORKER_SECONDS = 20
_MAINTENANCE_SECONDS = 300
# A job is only an offer, which the agenda repeats.
_JOB_SECONDS = 60


class _ChoreJob(Job):
    """Runs a chore and nothing else, whatever function its record names."""

    run_turn: Callable[[ChoreLease], None]

    def perform(self) -> None:
        chore, subject, lease = self.args
        self.run_turn(ChoreLease(Chore(chore), subject, lease))


class _NoTimeLimit(BaseDeathPenalty):
    """rq's own limit needs the main thread. A chore has its lease instead."""

    def setup_death_penalty(self) -> None: ...

    def cancel_death_penalty(self) -> None: ...


class _ThreadWorker(SimpleWorker):
    death_penalty_class = _NoTimeLimit
    max_connection_wait_time = _RESTART_SECONDS
    run_turn: Callable[[ChoreLease], None]

    def execute_job(self, job: Job, queue: Queue) -> None:
        if isinstance(job, _ChoreJob):
            job.run_turn = self.run_turn
        super().execute_job(job, queue)

    def _install_signal_handlers(self) -> None:
        """Signals belong to the process."""

    def procline(self, message: str) -> None:
        """So does its title."""

    def subscribe(self) -> None:
        """rq's remote commands act by signals."""

    def clean_group_registries(self) -> None:
        """There are no groups."""


class Crew:
    def __init__(
        self, connection: Redis, sizes: Mapping[Chore, int], run_turn: Callable[[ChoreLease], None]
    ) -> None:
        """`run_turn` is called on a worker's thread, and blocks it for the chore's length."""
        self._connection = connection
        self._sizes = sizes
        self._run_turn = run_turn
        self._queues = {
            chore: Queue(
                f"tokenmill-{chore}", connection, job_class=_ChoreJob, serializer=JSONSerializer
            )
            for chore in sizes
        }
        self._workers: dict[tuple[Chore, int], _ThreadWorker] = {}
        self._stopping = threading.Event()

    def start(self) -> None:
        for chore, size in self._sizes.items():
            for place in range(size):
                threading.Thread(target=self._work, args=(chore, place), daemon=True).start()

    def offer(self, turn: ChoreLease) -> None:
        """Blocks."""
        self._queues[turn.chore].enqueue_call(
            f"tokenmill_api.chores.{turn.chore}",
            args=(turn.chore, turn.subject, turn.lease),
            description=f"{turn.chore} {turn.subject}",
            timeout=-1,
            ttl=_JOB_SECONDS,
            result_ttl=0,
            failure_ttl=_JOB_SECONDS,
        )

    def stop(self) -> None:
        """Blocks. The threads end with the process."""
        self._stopping.set()
        with suppress(RedisError):
            for worker in list(self._workers.values()):
                SimpleWorker.register_death(worker)

    def _work(self, chore: Chore, place: int) -> None:
        while not self._stopping.is_set():
            try:
                worker = self._workers[chore, place] = self._hire(chore)
                # rq would log each failed try to reconnect, on every thread.
                worker.work(logging_level="CRITICAL")
            except RedisError as error:
                logger.debug("an rq worker starts again after %r", error)
            self._stopping.wait(_RESTART_SECONDS)

    def _hire(self, chore: Chore) -> _ThreadWorker:
        worker = _ThreadWorker(
            [self._queues[chore]],
            connection=self._connection,
            job_class=_ChoreJob,
            serializer=JSONSerializer,
            worker_ttl=_WORKER_SECONDS,
            maintenance_interval=_MAINTENANCE_SECONDS,
        )
        worker.run_turn = self._run_turn
        return worker
