"""Threads that share a kernel's items, on cores that other processes want too.

Every thread runs the same kernel, which takes items until none are left:

    @kernel
    def double(progress, thread, values):
        item = claim(progress)
        while item >= 0:
            values[item] *= 2
            finish(progress, 1)
            item = claim(progress)

    team.run(double, len(values), values)

The caller is thread 0 and waits for items, never for threads. A thread that wakes late finds
nothing to claim, so a kernel may touch its arrays only between `claim` and `finish`.
"""

import os
import threading
import weakref
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import I32, call
from tokenmill_worker.kernels.cpu.jit import inline, kernel
from tokenmill_worker.kernels.cpu.processor import FORM, TRIPLE

# The counters of `progress` lie a cache line apart: a thread that polls one does not slow another.
_ITEMS, _CLAIMED, _FINISHED, _PROGRESS_SIZE = 0, 8, 16, 24
# Some 100 microseconds. A longer wait suggests that the awaited thread has lost its core, and
# then sleeping frees this one for it.
_SPINS = 4000
_NAP_MICROSECONDS = 20

_Calls: TypeAlias = SimpleQueue[tuple[Any, Any, tuple[Any, ...]] | None]


class Team:
    def __init__(self, threads: int | None = None) -> None:
        """By default, one thread for each core that the process may use."""
        self.threads = threads or usable_cores()
        self._inboxes: list[_Calls] = [SimpleQueue() for _ in range(self.threads - 1)]
        for thread, inbox in enumerate(self._inboxes, start=1):
            name = f"kernels-{thread}"
            threading.Thread(target=_serve, args=(inbox, thread), name=name, daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Any, items: int, *arguments: Any) -> None:
        """Calls `function(progress, thread, *arguments)` and returns once `items` are finished."""
        progress = np.zeros(_PROGRESS_SIZE, np.int64)
        progress[_ITEMS] = items
        for inbox in self._inboxes[: max(items - 1, 0)]:
            inbox.put((function, progress, arguments))
        function(progress, 0, *arguments)
        wait_for(progress, items)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _serve(inbox: _Calls, thread: int) -> None:
    for function, progress, arguments in iter(inbox.get, None):
        function(progress, thread, *arguments)


@inline
def claim(progress: Any) -> int:
    """The next item, or -1 when all are taken."""
    item = _add(progress, _CLAIMED, 1)
    return item if item < progress[_ITEMS] else -1


@inline
def first_unclaimed(progress: Any) -> int:
    return _read(progress, _CLAIMED)


@inline
def try_claim(progress: Any, first: int, count: int) -> bool:
    """Takes `count` items from `first` on, unless another thread was quicker."""
    return _replace(progress, _CLAIMED, first, first + count)


@inline
def finish(progress: Any, count: int) -> None:
    """Makes what this thread wrote visible to those that wait for these items."""
    _add(progress, _FINISHED, count)


@kernel
def wait_for(progress: Any, count: int) -> None:
    """Returns once `count` items are finished."""
    spins = 0
    while _read(progress, _FINISHED) < count:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _nap()


def _counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _read(typing: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, types.int64), generate


@intrinsic
def _add(typing: Any, counters: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _counter(context, builder, signature, arguments)
        return builder.atomic_rmw("add", counter, arguments[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), generate


@intrinsic
def _replace(typing: Any, counters: Any, index: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _counter(context, builder, signature, arguments)
        outcome = builder.cmpxchg(counter, *arguments[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, types.int64, types.int64, types.int64), generate


@intrinsic
def _pause(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if TRIPLE.startswith("x86_64"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif FORM.name == "neon":
            call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` takes no time

    return types.void(), generate


@intrinsic
def _nap(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call(builder, "usleep", I32, I32(_NAP_MICROSECONDS))

    return types.void(), generate
