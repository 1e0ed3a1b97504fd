"""Takes the inputs of one call to their vectors, or each of their jobs to its own failure."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import numpy as np

from tokenmill.events import Ended
from tokenmill.jobs import Status
from tokenmill_worker.attached.client import RETRY_SECONDS, EngineError, Refusal
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter, TypedIds, Vector
from tokenmill_worker.scheduling.pooling import Input

logger = logging.getLogger(__name__)


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit >= 0 else small) / (1 + small)


# Engines choose a score's activation by rules of their own, so they are asked for the logit.
_ACTIVATIONS: Mapping[str, Callable[[float], float]] = {
    "Sigmoid": _sigmoid,
    "Tanh": math.tanh,
    "ReLU": lambda logit: max(logit, 0),
    "GELU": lambda logit: logit * (1 + math.erf(logit / math.sqrt(2))) / 2,
    "SiLU": lambda logit: logit * _sigmoid(logit),
}


class Answer(NamedTuple):
    inputs: list[Input]
    outcome: list[Vector] | Ended
    """If it is an ending, the inputs are all of one job."""


class PoolingCalls:
    """Lives on the engine's event loop."""

    def __init__(
        self,
        adapter: PoolingAdapter,
        confirm_engine: Callable[[], Awaitable[None]],
        deliver: Callable[[Answer], None],
    ) -> None:
        """`confirm_engine` returns only if the engine is still there."""
        self._adapter = adapter
        self._confirm_engine = confirm_engine
        self._deliver = deliver

    async def answer(self, inputs: list[Input]) -> None:
        """One call, or if that fails, one for each job, so that only the guilty one fails."""
        owners = dict.fromkeys(each.owner for each in inputs)
        if len(owners) > 1:
            try:
                return self._deliver(Answer(inputs, await self._call(inputs)))
            except Exception as error:
                await self._confirm_engine()
                logger.warning("a call for %d jobs failed, and is split: %s", len(owners), error)
        parts = ([each for each in inputs if each.owner is owner] for owner in owners)
        await asyncio.gather(*map(self._answer_one_job, parts))
        return None

    async def _answer_one_job(self, inputs: list[Input]) -> None:
        outcome: list[Vector] | Ended
        try:
            outcome = await self._persist(inputs)
        except Refusal as error:
            outcome = Ended(Status.FAILED, "engine_refused", f"the engine refused it: {error}")
        except EngineError as error:
            outcome = Ended(Status.FAILED, "engine_error", f"the engine failed: {error}")
        except Exception as error:
            logger.exception("job %s could not be run", inputs[0].owner.job.id)
            message = f"The worker could not run this job: {type(error).__name__}."
            outcome = Ended(Status.FAILED, "engine_error", message)
        self._deliver(Answer(inputs, outcome))

    async def _persist(self, inputs: list[Input]) -> list[Vector]:
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return await self._call(inputs)
            except Refusal:
                raise
            except EngineError as error:
                await self._confirm_engine()
                logger.warning("a call for job %s failed: %s", inputs[0].owner.job.id, error)
                if (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)

    async def _call(self, inputs: list[Input]) -> list[Vector]:
        pooler = self._adapter.pooler
        if pooler.modes not in ((), ("lasttoken",)) and any(it.first_pooled for it in inputs):
            raise Refusal("it cannot leave a prompt's tokens out of the pooling")
        vectors = await self._adapter.pool(
            [TypedIds(it.token_ids, it.second_start) for it in inputs]
        )
        if pooler.activation == "Identity":
            return vectors
        activate = _ACTIVATIONS[pooler.activation]
        return [np.array([activate(float(logit))], np.float32) for [logit] in vectors]
