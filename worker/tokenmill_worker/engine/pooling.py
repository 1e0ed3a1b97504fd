"""The engine of a model that embeds or reranks. A step runs some whole inputs, of any jobs."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from tokenmill.events import Ended, Event
from tokenmill.jobs import Job, Status
from tokenmill_worker.engine.passes import is_fatal, model_failure
from tokenmill_worker.scheduling.pooling import Input, PoolingJobs, group_by_length

if TYPE_CHECKING:  # it imports transformers
    from tokenmill_worker.model.pooling import PoolingModel

logger = logging.getLogger(__name__)

_Outcome: TypeAlias = npt.NDArray[np.float32] | Exception

_MOST_TEAMS = 4  # more would wait for the GIL


class PoolingEngine:
    """Implements `interface.Engine`."""

    def __init__(self, model: "PoolingModel", jobs: PoolingJobs, threads: int = 1) -> None:
        """`threads` are the CPU's, if passes may run side by side on them."""
        self.capacity, self.stats = jobs.capacity, jobs.stats
        self._model = model
        self._jobs = jobs
        # Threads that share a pass wait for each other after every operation, and so for any that
        # has lost its core. So small teams each take a pass, and only a lone pass gets them all.
        self._num_teams = max(count for count in range(1, _MOST_TEAMS + 1) if not threads % count)
        self._teams = None
        if self._num_teams > 1:
            start = partial(_use_threads, threads // self._num_teams)
            self._teams = ThreadPoolExecutor(self._num_teams, "pass", start)

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        self._jobs.add(job, log, priority)

    def abort(self, job_id: str) -> None:
        self._jobs.abort(job_id)

    def step(self) -> list[tuple[str, Event]]:
        if inputs := self._jobs.take():
            groups = group_by_length(inputs, self._model.most_padding, self._num_teams)
            run_each = self._teams.map if self._teams and len(groups) > 1 else map
            for group, outcome in zip(groups, run_each(self._forward, groups), strict=True):
                self._settle(group, outcome)
            self.stats.steps += 1
        return self._jobs.take_events()

    def _forward(self, inputs: list[Input]) -> _Outcome:
        try:
            return self._model.forward(inputs)
        except Exception as error:
            if is_fatal(error):
                raise
            return error

    def _settle(self, inputs: list[Input], outcome: _Outcome) -> None:
        """A pass that raised is run again for each job, so that only the guilty one fails."""
        if not isinstance(outcome, Exception):
            self._jobs.finish(inputs, outcome)
        elif len(owners := dict.fromkeys(each.owner for each in inputs)) > 1:
            logger.warning("a step raised %r: running it again in parts", outcome)
            for owner in owners:
                part = [each for each in inputs if each.owner is owner]
                self._settle(part, self._forward(part))
        else:
            owner, failure = inputs[0].owner, model_failure(outcome)
            logger.error("job %s raised", owner.job.id, exc_info=outcome)
            self._jobs.end(owner, Ended(Status.FAILED, failure.code, failure.message))


def _use_threads(count: int) -> None:
    """For the calling thread. Its first question to torch would otherwise undo this."""
    torch.get_num_threads()
    torch.set_num_threads(count)
