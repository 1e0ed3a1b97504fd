"""Runs a step's forward pass and first draws, and pins any fault on the job that caused it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import torch

from tokenmill.events import Logprobs
from tokenmill_worker.engine.choices import Choice
from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.model.interface import Model
from tokenmill_worker.sampling.interface import Deferred, Outcome, RowFailure, Sampler
from tokenmill_worker.scheduling.packing import pack
from tokenmill_worker.scheduling.sequence import Chunk
from tokenmill_worker.speculation.verify import Trial

logger = logging.getLogger(__name__)

Work: TypeAlias = tuple[Choice, Chunk]
Returned = TypeVar("Returned")

_NAN = RowFailure("invalid_logits", "the model gave NaN for this request's prompt")
# Libraries that torch calls report a broken device as a plain RuntimeError.
_DEVICE_FAULTS = ("CUDA error", "CUDA driver error", "Error [CUDA]", "CUDNN_STATUS", "HIP error")


@dataclass(slots=True)
class Results:
    """Of one forward pass. No sequence has changed yet, so a pass can be thrown away."""

    logits: torch.Tensor
    failures: list[tuple[Choice, RowFailure]] = field(default_factory=list)
    scores: list[tuple[Choice, list[Logprobs]]] = field(default_factory=list)
    read: list[Work] = field(default_factory=list)
    """Sound chunks that lead to no draw."""
    trials: list[Trial[Choice]] = field(default_factory=list)
    draws: list[Outcome] = field(default_factory=list)
    """The first of each trial."""


class Forward:
    def __init__(self, model: Model, sampler: Sampler) -> None:
        self._model = model
        self._sampler = sampler

    def run(self, work: Sequence[Work]) -> Iterator[Results]:
        """One pass, or if that raises, halves of it until the guilty job stands alone.

        Each result's logits hold until the next result is asked for.
        """
        results: Results | None
        try:
            results = self._collect(work, self._model.forward(pack([chunk for _, chunk in work])))
        except Exception as error:
            if is_fatal(error):
                raise
            results = _blame(work, error)
        if results is not None:
            yield results
            return
        jobs = list(dict.fromkeys(choice.progress for choice, _ in work))
        first_half = set(jobs[: len(jobs) // 2])
        yield from self.run([each for each in work if each[0].progress in first_half])
        yield from self.run([each for each in work if each[0].progress not in first_half])

    def launch(self, batch: Batch) -> torch.Tensor | None:
        """The first half of a pass, which need not wait for the device. A fault gives None."""
        return _unless_it_raises("a forward pass", lambda: self._model.forward(batch))

    def collect(self, work: Sequence[Work], logits: torch.Tensor) -> Results | None:
        """The second half, for the choices that are still open. A fault gives None."""
        return _unless_it_raises("sampling", lambda: self._collect(work, logits))

    def draw_again(
        self, logits: torch.Tensor, trials: Sequence[Trial[Choice]]
    ) -> list[Outcome] | None:
        """The draws after accepted drafts. A fault gives None, and is traced in the next step."""
        return _unless_it_raises("sampling after a draft", lambda: self._draw(logits, trials))

    def draw_deferred(self, deferred: Mapping[Choice, Deferred]) -> list[Outcome] | None:
        """The draws that earlier passes left open. A fault gives None."""
        trials = [Trial(choice, row, ()) for row, choice in enumerate(deferred)]
        rows = [each.logits for each in deferred.values()]
        return _unless_it_raises("a deferred draw", lambda: self._draw(torch.stack(rows), trials))

    def _collect(self, work: Sequence[Work], logits: torch.Tensor) -> Results:
        results = Results(logits)
        end = 0
        for choice, chunk in work:
            start, end = end, end + chunk.num_logit_rows
            if choice.closed or chunk.is_void:
                continue
            if choice.prompt_logprobs is not None:
                self._score(results, choice, chunk, start)
            if chunk.end == len(chunk.sequence.token_ids) and choice.output.finished is None:
                results.trials.append(Trial(choice, end - 1 - len(chunk.drafts), chunk.drafts))
            elif results.logits[end - 1, 0].isnan():  # NaN in the cache reaches every logit
                results.failures.append((choice, _NAN))
            else:
                results.read.append((choice, chunk))
        if results.trials:
            results.draws = self._draw(results.logits, results.trials)
        return results

    def _score(self, results: Results, choice: Choice, chunk: Chunk, first_row: int) -> None:
        # The logits at each position score the token after it.
        first_position = chunk.sequence.num_scored_tokens or 0
        targets = chunk.sequence.token_ids[first_position + 1 : chunk.end + 1]
        if not targets:
            return
        scores = self._sampler.score(
            results.logits[first_row : first_row + len(targets)],
            targets,
            choice.progress.job.params.prompt_logprobs or 0,
        )
        if isinstance(scores, RowFailure):
            results.failures.append((choice, scores))
        else:
            results.scores.append((choice, scores))

    def _draw(self, logits: torch.Tensor, trials: Sequence[Trial[Choice]]) -> list[Outcome]:
        rows = [trial.row for trial in trials]
        return self._sampler.sample(logits, rows, [trial.owner.slot for trial in trials])


def _unless_it_raises(name: str, call: Callable[[], Returned]) -> Returned | None:
    try:
        return call()
    except Exception as error:
        if is_fatal(error):
            raise
        logger.warning("%s raised %r", name, error)
        return None


def _blame(work: Sequence[Work], error: Exception) -> Results | None:
    """The failure of the job that raised, or None while there are several suspects."""
    suspect = work[0][0]
    if any(choice.progress is not suspect.progress for choice, _ in work):
        logger.warning("a step raised %r: running it again in parts", error)
        return None
    logger.error("job %s raised", suspect.progress.job.id, exc_info=error)
    return Results(torch.empty(0), failures=[(suspect, model_failure(error))])


def model_failure(error: Exception) -> RowFailure:
    cause = str(error).partition("\n")[0]
    return RowFailure("model_error", f"the model raised {type(error).__name__}: {cause}")


def is_fatal(error: Exception) -> bool:
    """After such an error every later call on the device fails too, whichever job makes it."""
    if isinstance(error, torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and any(fault in str(error) for fault in _DEVICE_FAULTS)
