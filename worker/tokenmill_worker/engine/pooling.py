"""The engine of a model that embeds or reranks. A step runs some whole inputs, of any jobs."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.events import Ended, Event
from tokenmill.jobs import Job, Status
from tokenmill_worker.engine.passes import is_fatal, model_failure
from tokenmill_worker.scheduling.pooling import Input, PoolingJobs, group_by_length

if TYPE_CHECKING:  # it imports transformers
    from tokenmill_worker.model.pooling import PoolingModel

logger = logging.getLogger(__name__)


class PoolingEngine:
    """Implements `interface.Engine`."""

    def __init__(self, model: "PoolingModel", jobs: PoolingJobs) -> None:
        self.capacity, self.stats = jobs.capacity, jobs.stats
        self._model = model
        self._jobs = jobs

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        self._jobs.add(job, log, priority)

    def abort(self, job_id: str) -> None:
        self._jobs.abort(job_id)

    def step(self) -> list[tuple[str, Event]]:
        inputs = self._jobs.take()
        for group in group_by_length(inputs, self._model.most_padding):
            self._run(group)
        self.stats.steps += bool(inputs)
        return self._jobs.take_events()

    def _run(self, inputs: list[Input]) -> None:
        """One pass, or if that raises, one for each job, so that only the guilty one fails."""
        try:
            vectors = self._model.forward(inputs)
        except Exception as error:
            if is_fatal(error):
                raise
            owners = dict.fromkeys(each.owner for each in inputs)
            if len(owners) > 1:
                logger.warning("a step raised %r: running it again in parts", error)
                for owner in owners:
                    self._run([each for each in inputs if each.owner is owner])
                return
            logger.exception("job %s raised", inputs[0].owner.job.id)
            failure = model_failure(error)
            self._jobs.end(inputs[0].owner, Ended(Status.FAILED, failure.code, failure.message))
        else:
            self._jobs.finish(inputs, vectors)
