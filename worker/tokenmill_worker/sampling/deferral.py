"""Decides whether a step waits for a row's grammar and plugins, or goes on without that row.

Work that a job's allowance covers is done within the step. The rest goes to the job's own thread,
and the draw is *deferred*: it is made again, from the same logits, once that work is done.

Masks that are afforded are computed on the compute thread, since llguidance limits its own work.
Plugins never are. They run on a shared thread, which the step waits for, but only for so long.
"""

import time
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from typing import TypeAlias

import torch

from tokenmill.params import SamplingParams
from tokenmill_worker.sampling.allowance import MOST_CREDIT_SECONDS, ROW_SECONDS, Allowance
from tokenmill_worker.sampling.background import BackgroundThread, QuickSwitching
from tokenmill_worker.sampling.interface import RowFailure
from tokenmill_worker.sampling.processors import Processors
from tokenmill_worker.sampling.rows import copy_rows, write_finite_rows
from tokenmill_worker.sampling.slots import OpenSlot
from tokenmill_worker.sampling.structured import Constraint, GrammarCompiler

_REST_FACTOR = 4  # so the jobs' own threads together use a fifth of a core, beside other jobs
_GIVE_WAY_SECONDS = 1.0  # after another job's draw; longer than a step
_SLICE_SECONDS = 0.05  # of a resumed job's tokens, between two rests

_HUNG = RowFailure("sampling_timeout", "the request's logits processors or grammar did not return")

Rows: TypeAlias = dict[int, OpenSlot]
"""By the row of the logits."""


class Deferrals:
    def __init__(self, processors: Processors, grammars: GrammarCompiler) -> None:
        self._processors = processors
        self._grammars = grammars
        self._allowances = weakref.WeakValueDictionary[int, Allowance]()
        self._with_threads = weakref.WeakSet[Allowance]()
        self._shared_thread: BackgroundThread | None = None
        self._quick_switching = QuickSwitching()

    def allowance_for(self, params: SamplingParams) -> Allowance | None:
        """The same one for all the choices of a job, which share this very object."""
        if params.grammar is None and not params.processors:
            return None
        if (allowance := self._allowances.get(id(params))) is None:
            grammar = None if params.grammar is None else self._grammars.private(params.grammar)
            allowance = self._allowances[id(params)] = Allowance(params, grammar)
        return allowance

    def prepare(self, slots: Sequence[OpenSlot]) -> set[OpenSlot]:
        """Begins a round of draws, and computes its masks. Returns the slots to defer."""
        if not self._allowances:
            return set()
        now, deferred = time.monotonic(), set()
        allowed = [(slot, slot.allowance) for slot in slots if slot.allowance and not slot.failure]
        num_rows = Counter(allowance for slot, allowance in allowed if slot.call is None)
        for allowance, count in num_rows.items():
            allowance.earn(now, count, len(num_rows))
        for slot, allowance in allowed:
            if allowance.has_hung:
                slot.failure = _HUNG
            elif not self._prepare_mask(slot, allowance):
                deferred.add(slot)
        return deferred

    def process(self, logits: torch.Tensor, rows: Rows) -> dict[int, RowFailure | None]:
        """Runs the plugins. Returns the rows that failed, and None for each row to defer."""
        outcomes: dict[int, RowFailure | None] = {}
        unlimited: Rows = {}
        jobs: dict[Allowance, Rows] = {}
        for row, slot in rows.items():
            if slot.allowance is None:
                unlimited[row] = slot
            elif slot.processed is None:
                jobs.setdefault(slot.allowance, {})[row] = slot
            elif isinstance(slot.processed, RowFailure):
                outcomes[row] = slot.processed
            else:
                write_finite_rows(logits, [row], slot.processed)
        outcomes |= self._apply(logits, unlimited)
        cheap = {
            job: own for job, own in jobs.items() if job.affords(job.plugin_seconds * len(own))
        }
        if cheap and (failures := self._process_together(logits, cheap)) is not None:
            outcomes |= failures
            jobs = {job: own for job, own in jobs.items() if job not in cheap}
        for job, own in jobs.items():
            slots = list(own.values())
            copy = copy_rows(logits, list(own))
            call = job.submit(partial(self._process_apart, job, copy, slots))
            self._with_threads.add(job)
            self._quick_switching.during(call)
            for row, slot in own.items():
                slot.call, outcomes[row] = call, None
        return outcomes

    def finish(self, slots: Sequence[OpenSlot]) -> None:
        """Ends a round. A job's thread rests only while some other job draws without delay."""
        self._quick_switching.end_if_done()
        if not self._with_threads:
            return
        # A call that is blocked for good keeps its job's allowance alive.
        self._with_threads -= {job for job in self._with_threads if job.has_hung}
        jobs = list(self._with_threads)
        undelayed = {slot.allowance for slot in slots if slot.call is None}
        rest_factor = _REST_FACTOR * max(sum(job.is_busy for job in jobs), 1)
        for job in jobs:
            if job.thread and undelayed - {job}:
                job.thread.give_way(time.monotonic() + _GIVE_WAY_SECONDS, rest_factor)

    def _prepare_mask(self, slot: OpenSlot, job: Allowance) -> bool:
        """Whether the slot can be drawn from now."""
        if slot.call:
            if not slot.call.done():
                return False
            slot.call.result()  # a fault is traced to its job, like any that sampling raises
        constraint = slot.constraint
        if constraint is None or constraint.is_prepared:
            return True
        if job.affords(job.mask_seconds):
            started = time.thread_time()
            is_prepared = constraint.prepare(job.credit_seconds)
            job.mask_seconds = time.thread_time() - started
            job.credit_seconds -= job.mask_seconds
            if is_prepared:
                return True
        # Part of the work is done by a thread of llguidance, which only the wall clock sees.
        slot.call = job.submit(partial(_prepare_apart, job, constraint), time.monotonic)
        self._with_threads.add(job)
        return False

    def _process_together(
        self, logits: torch.Tensor, jobs: dict[Allowance, Rows]
    ) -> dict[int, RowFailure] | None:
        """One call for these jobs. None if it is late: only a call for each can tell who is."""
        rows = {row: slot for own in jobs.values() for row, slot in own.items()}
        order = list(rows)
        copy = copy_rows(logits, order)  # a late call goes on writing to it
        if copy.is_cuda:
            torch.cuda.synchronize(copy.device)  # or a plugin would be charged for the forward pass
        if self._shared_thread is None:
            self._shared_thread = BackgroundThread()
            self._close_shared_thread = weakref.finalize(self, self._shared_thread.close)
        weights = {job: max(job.plugin_seconds, ROW_SECONDS) for job in jobs}
        expected = sum(weights[job] * len(own) for job, own in jobs.items())
        started = time.monotonic()
        call = self._shared_thread.submit(
            partial(self._apply, copy, dict(enumerate(rows.values())))
        )
        is_done = bool(wait([call], MOST_CREDIT_SECONDS + expected).done)
        scale = (time.monotonic() - started) / expected
        for job, own in jobs.items():
            job.plugin_seconds = weights[job] * scale
            job.credit_seconds -= job.plugin_seconds * len(own)
        if not is_done or call.exception():
            self._quick_switching.during(call)
            self._close_shared_thread()
            self._shared_thread = None
            return None
        write_finite_rows(logits, order, copy)
        return {order[index]: failure for index, failure in call.result().items()}

    def _process_apart(self, job: Allowance, logits: torch.Tensor, slots: list[OpenSlot]) -> None:
        started = time.monotonic()
        failures = self._apply(logits, dict(enumerate(slots)))
        job.plugin_seconds = (time.monotonic() - started) / len(slots)
        for row, slot in enumerate(slots):
            slot.processed = failures.get(row) or logits[row : row + 1]

    def _apply(self, logits: torch.Tensor, rows: Rows) -> dict[int, RowFailure]:
        histories = {row: slot.history for row, slot in rows.items() if slot.history}
        return self._processors.apply(logits, histories)


def _prepare_apart(job: Allowance, constraint: Constraint) -> None:
    started = time.monotonic()
    constraint.prepare(_SLICE_SECONDS, job.grammar)
    job.mask_seconds = time.monotonic() - started
