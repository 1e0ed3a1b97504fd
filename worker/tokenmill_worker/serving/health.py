"""Tells a sick worker from a bad request, since both show as a job that fails in the engine."""

import logging
from collections.abc import Callable

from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended
from tokenmill.jobs import Job, Status
from tokenmill.params import SamplingParams
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.leases import JobLease

logger = logging.getLogger(__name__)

_FAULTS_IN_A_ROW = 3
_MOST_REMEMBERED_FAULTS = 1024
# Any other code says what is wrong with the request, and would be the same on every worker.
_WORKER_FAULTS = frozenset(
    {"engine_error", "invalid_logits", "model_error", "processor_failed", "slot_closed"}
)
# Shorter than a block, so that the prefix cache cannot answer for the model.
_PROBE = Job(
    id="probe",
    prompts=[[0, 1, 2, 3]],
    params=SamplingParams(max_tokens=2, seed=0, ignore_eos=True),
)


def may_be_the_workers(ending: Ended) -> bool:
    return ending.status is Status.FAILED and ending.code in _WORKER_FAULTS


class Health:
    """After a fault the worker claims nothing until it has run a small job of its own, the probe.

    It is sick if the probe keeps failing, or if it fails one job after another that other workers
    then complete. A request cannot bring about either.
    """

    def __init__(self, engine_loop: EngineLoop, on_probed: Callable[[bool], None]) -> None:
        """`on_probed` is told whether each probe has passed."""
        self.is_in_doubt = False
        self.sickness: str | None = None
        """Why the worker must leave the fleet."""
        self.probe: JobLease | None = None
        self._engine_loop = engine_loop
        self._on_probed = on_probed
        self._failed_probes = 0
        self._faults: dict[str, Ended] = {}  # by job, since this worker last completed one
        self._completed_elsewhere = 0

    @property
    def is_broken(self) -> bool:
        """Whether it can run nothing at all. A worker that is only sick can still drain."""
        return self._failed_probes >= _FAULTS_IN_A_ROW

    def on_fault(self, job_id: str, fault: Ended) -> None:
        logger.warning("job %s met a fault here: %s (%s)", job_id, fault.message, fault.code)
        self._faults[job_id] = fault
        if len(self._faults) > _MOST_REMEMBERED_FAULTS:
            del self._faults[next(iter(self._faults))]
        self.is_in_doubt = True
        self.probe_if_in_doubt()

    def on_completed(self) -> None:
        self._faults.clear()
        self._completed_elsewhere = 0

    def on_completed_elsewhere(self, job_id: str) -> None:
        if (fault := self._faults.pop(job_id, None)) is None:
            return
        self._completed_elsewhere += 1
        if self._completed_elsewhere >= _FAULTS_IN_A_ROW:
            self._fall_sick("jobs in a row that other workers then completed", fault)

    def probe_if_in_doubt(self) -> None:
        if self.is_in_doubt and self.probe is None:
            self.probe = JobLease(_PROBE, "", -1, Footprint.of(_PROBE))
            self._engine_loop.change([], [(self.probe, [])])

    def on_probe_ended(self, ending: Ended) -> None:
        self.probe, self.is_in_doubt = None, ending.status is not Status.COMPLETED
        self._failed_probes = self._failed_probes + 1 if self.is_in_doubt else 0
        if self.is_broken:
            self._fall_sick("test jobs of its own in a row", ending)
        self._on_probed(not self.is_in_doubt)

    def _fall_sick(self, what: str, fault: Ended) -> None:
        self.sickness = f"it failed {_FAULTS_IN_A_ROW} {what}: {fault.message} ({fault.code})"
