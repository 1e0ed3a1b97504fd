"""A running worker: the engine on the calling thread, and all else on a second."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

import uvloop

from tokenmill.broker.consumer import Consumer, Room
from tokenmill.broker.fleet import read_status
from tokenmill.broker.store import Store
from tokenmill.broker.subscriber import Listener, Subscriber
from tokenmill_worker.interface import Engine, RemoteEngine
from tokenmill_worker.serving.compute_thread import EngineLoop, StepEvents
from tokenmill_worker.serving.exchange import Exchanger
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.report import Reporter
from tokenmill_worker.telemetry.summary import log_summaries

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_LAST_STEP_SECONDS = 2.0


class WorkerService:
    def __init__(
        self,
        engine: Engine,
        reporter: Reporter,
        observer: Observer,
        *,
        redis_url: str,
        pool: str,
        lease_seconds: float,
        stall_seconds: float,
        summary_seconds: float,
        finish_seconds: float = 0.0,
    ) -> None:
        self._engine_loop = EngineLoop(engine)
        self._reporter = reporter
        self._observer = observer
        self._redis_url = redis_url
        self._pool = pool
        self._lease_seconds = lease_seconds
        self._stall_seconds = stall_seconds
        self._summary_seconds = summary_seconds
        self._finish_seconds = finish_seconds
        self._engine_has_stopped = threading.Event()
        self.was_told_to_stop = False

    def run(self) -> None:
        """Serves until a signal, a dismissal or a remote engine's loss. Call it on the main thread.

        If the engine breaks or hangs, the process exits without handing its jobs back. The leases
        then run out, which is what counts an attempt against a job that kills its workers. A sick
        worker leaves as at SIGTERM, and then exits with 1.
        """
        with _stop_signals() as signals:
            talker = threading.Thread(target=self._talk, args=(signals,), name="store")
            talker.start()
            try:
                self._engine_loop.run()
            except Exception:
                logger.exception("the engine is broken")
                _exit_now(1)
            self._engine_has_stopped.set()
            talker.join()

    def _talk(self, signals: socket.socket) -> None:
        try:
            uvloop.run(self._serve(signals))
        except Exception:
            logger.exception("cannot work with the store")
            _exit_now(1)
        self._engine_loop.stop()
        if not self._engine_has_stopped.wait(_LAST_STEP_SECONDS):
            _exit_now(0)

    async def _serve(self, signals: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        async with Store(self._redis_url) as store, asyncio.TaskGroup() as tasks:
            exchanger = Exchanger(
                self._create_consumer(store),
                self._engine_loop,
                lease_seconds=self._lease_seconds,
                report=self._reporter.report,
                observer=self._observer,
                finish_seconds=self._finish_seconds,
                listen=partial(_listen, store),
            )

            def deliver(events: StepEvents) -> None:
                with suppress(RuntimeError):  # the last step may outlast the event loop
                    loop.call_soon_threadsafe(exchanger.on_step, events)

            self._engine_loop.deliver = deliver
            duties = (
                self._obey(signals, exchanger),
                self._leave_if_lost(exchanger),
                self._watch_engine(),
                self._observe(store),
            )
            others = [tasks.create_task(duty) for duty in duties]
            await exchanger.run()
            self.was_told_to_stop |= exchanger.is_dismissed
            for task in others:
                task.cancel()
        if exchanger.sickness:
            logger.error("this worker has left the fleet, since %s", exchanger.sickness)
            _exit_now(1)

    def _create_consumer(self, store: Store) -> Consumer:
        identity, capacity = self._reporter.identity, self._engine_loop.engine.capacity
        return Consumer(
            store,
            self._pool,
            worker_id=identity.id,
            fingerprint=identity.fingerprint,
            weights=identity.weights,
            lease_seconds=self._lease_seconds,
            capacity=Room(capacity.sequences, capacity.tokens),
            abilities=identity.abilities,
        )

    async def _observe(self, store: Store) -> None:
        await asyncio.gather(
            self._observer.run(partial(read_status, store, self._pool)),
            log_summaries(self._engine_loop.engine, self._observer.stats, self._summary_seconds),
        )

    async def _watch_engine(self) -> None:
        # Counts its own wake-ups, not the clock, so that a frozen process is not taken for hung.
        turn, stalled_seconds = None, 0.0
        while stalled_seconds < self._stall_seconds:
            await asyncio.sleep(_WATCH_SECONDS)
            previous, turn = turn, self._engine_loop.busy_since
            is_stalled = turn is not None and turn == previous
            stalled_seconds = stalled_seconds + _WATCH_SECONDS if is_stalled else 0.0
        logger.error("a step has hung for %g s (--stall-seconds); exiting", self._stall_seconds)
        _exit_now(1)

    async def _leave_if_lost(self, exchanger: Exchanger) -> None:
        if isinstance(engine := self._engine_loop.engine, RemoteEngine):
            await asyncio.shield(asyncio.wrap_future(engine.lost))
            exchanger.on_engine_lost()

    async def _obey(self, signals: socket.socket, exchanger: Exchanger) -> None:
        """A second Ctrl-C does not wait for jobs to finish. A platform may repeat its SIGTERM."""
        loop = asyncio.get_running_loop()
        await loop.sock_recv(signals, 1)
        self.was_told_to_stop = True
        exchanger.leave()
        while (await loop.sock_recv(signals, 1))[0] != signal.SIGINT:
            pass
        exchanger.leave(at_once=True)


async def _listen(store: Store, consumer: Consumer, listener: Listener) -> None:
    subscriber = Subscriber(store, consumer.shard)
    subscriber.add(consumer.wake_channel, listener)
    await subscriber.run()


@contextmanager
def _stop_signals() -> Iterator[socket.socket]:
    """A socket that turns readable at a signal, even while this thread is inside a long kernel."""
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)


def _exit_now(status: int) -> NoReturn:
    """A normal exit would wait for the thread that is stuck."""
    logging.shutdown()
    os._exit(status)
