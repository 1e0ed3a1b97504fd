"""A thread for calls that the compute thread must not depend on: they may be slow, or never end."""

import atexit
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

CALL_LIMIT_SECONDS = 60.0
"""A call that takes longer has hung."""
_BUSY_EXIT_SECONDS = 0.1
_IDLE_EXIT_SECONDS = 2.0
_SWITCH_SECONDS = 0.00005

Result = TypeVar("Result")
Clock: TypeAlias = Callable[[], float]


class BackgroundThread:
    """Makes calls in order. While it is told to give way, it rests after each of them."""

    def __init__(self) -> None:
        self.has_hung = False
        """A call has outlasted the limit. It and those after it may never be done."""
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any], Clock] | None]
        self._calls = SimpleQueue()
        self._closed = threading.Event()
        self._busy_since: float | None = None
        self._gives_way_until = self._rest_factor = 0.0
        self._thread = threading.Thread(target=self._serve, name="sampling", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="sampling-limit", daemon=True).start()

    def submit(
        self, function: Callable[[], Result], cpu_clock: Clock = time.thread_time
    ) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, function, cpu_clock))
        return future

    def give_way(self, until: float, rest_factor: float) -> None:
        """Until then, on the monotonic clock, each second of CPU time costs this many of rest."""
        self._gives_way_until, self._rest_factor = until, rest_factor

    def close(self) -> None:
        """Ends the thread after the call in hand, and cancels the others."""
        self._closed.set()
        self._calls.put(None)

    def _serve(self) -> None:
        atexit.register(self._stop_for_exit)
        try:
            while call := self._calls.get():
                if self._closed.is_set():
                    call[0].cancel()
                cpu_seconds = self._make(*call)
                del call  # or it would keep alive the job whose end closes this thread
                self._rest(cpu_seconds)
        finally:
            atexit.unregister(self._stop_for_exit)

    def _make(self, future: Future[Any], function: Callable[[], Any], cpu_clock: Clock) -> float:
        started = cpu_clock()
        if future.set_running_or_notify_cancel():
            self._busy_since = time.monotonic()
            try:
                future.set_result(function())
            except BaseException as error:  # SystemExit too must fail one job, and no more
                future.set_exception(RuntimeError(repr(error)))
            self._busy_since = None
        return cpu_clock() - started

    def _rest(self, cpu_seconds: float) -> None:
        rested = time.monotonic() + cpu_seconds * self._rest_factor
        while (left := min(rested, self._gives_way_until) - time.monotonic()) > 0:
            if self._closed.wait(left):
                return

    def _watch(self) -> None:
        while self._thread.is_alive() and not self.has_hung:
            self._thread.join(CALL_LIMIT_SECONDS / 20)
            since = self._busy_since
            if since is not None and time.monotonic() - since > CALL_LIMIT_SECONDS:
                self.has_hung = True
                self._interrupt()

    def _interrupt(self) -> None:
        """Ends a call that spins in Python. One that is blocked stays, and costs no CPU time."""
        self.close()
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )

    def _stop_for_exit(self) -> None:
        """A thread that comes back from torch while the interpreter ends aborts the process."""
        if self._busy_since is not None:
            self._interrupt()
            self._thread.join(_BUSY_EXIT_SECONDS)
        else:
            self.close()
            self._thread.join(_IDLE_EXIT_SECONDS)


class QuickSwitching:
    """Shortens Python's switch interval while calls that may keep the GIL are under way.

    After each of a step's calls into torch or a kernel, it would wait 5 ms for such a call.
    """

    def __init__(self) -> None:
        self._calls: list[Future[Any]] = []
        self._usual_seconds = sys.getswitchinterval()

    def during(self, call: Future[Any]) -> None:
        self._calls.append(call)
        sys.setswitchinterval(_SWITCH_SECONDS)

    def end_if_done(self) -> None:
        if self._calls:
            self._calls = [call for call in self._calls if not call.done()]
            if not self._calls:
                sys.setswitchinterval(self._usual_seconds)
