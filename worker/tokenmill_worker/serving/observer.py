"""Watches jobs come and go, for metrics, logs and traces. It changes nothing about them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from tokenmill.events import Finished, Pooled, Token
from tokenmill.jobs import Job, Status
from tokenmill.tracing import Span, Tracer
from tokenmill_worker.serving.compute_thread import StepEvents
from tokenmill_worker.serving.leases import JobLease
from tokenmill_worker.telemetry.job_stats import JobStats

logger = logging.getLogger("tokenmill_worker.observer")  # users filter by this documented name


@dataclass(slots=True)
class _Tenure:
    """The time for which this worker holds one lease."""

    tokens_at_claim: int
    failed_over: bool
    span: Span | None
    first_token_seconds: float | None = None
    last_token_at: dict[int, float] = field(default_factory=dict)
    """For each choice."""


class Observer:
    """Lives on the exchanger's thread, so that its work overlaps the engine's next step."""

    def __init__(self, worker_id: str, tracer: Tracer | None) -> None:
        self.stats = JobStats()
        self._worker_id = worker_id
        self._tracer = tracer
        self._tenures: dict[JobLease, _Tenure] = {}
        self._unexplained: asyncio.Queue[JobLease] = asyncio.Queue()

    def on_claim(self, lease: JobLease, *, failed_over: bool) -> None:
        job, span = lease.job, None
        is_first = not (failed_over or lease.logged)
        self.stats.failovers += failed_over
        if is_first:
            self.stats.queue_seconds[job.lane].observe(_age(job))
        if self._tracer and job.traceparent:
            if is_first:
                since = min(job.created_at, time.time())
                wait = self._tracer.start("queue", job.traceparent, "INTERNAL", at=since)
                wait.end(_describe(job))
            span = self._tracer.start("generate", job.traceparent, "CONSUMER")
        self._tenures[lease] = _Tenure(lease.generated_tokens, failed_over, span)

    def on_refusal(self) -> None:
        self.stats.endings[Status.FAILED] += 1

    def on_step(self, events: StepEvents) -> None:
        now, sequences = time.monotonic(), 0
        observe_gap = self.stats.token_gap_seconds.observe
        for lease, event in events:
            if (tenure := self._tenures.get(lease)) is None:
                continue  # released during the step
            if type(event) is Token:
                previous = tenure.last_token_at.get(event.choice)
                if previous is now:
                    continue  # an accepted draft, which arrives with the token before it
                if previous is not None:
                    observe_gap(now - previous)
                elif not (tenure.last_token_at or tenure.tokens_at_claim):
                    tenure.first_token_seconds = age = _age(lease.job)
                    self.stats.first_token_seconds[lease.job.lane].observe(age)
                tenure.last_token_at[event.choice] = now
                sequences += 1
            elif type(event) is Finished:
                self.stats.finished_choices[event.reason] += 1
            elif type(event) is Pooled:
                sequences += 1
        if sequences:
            self.stats.batch_size.observe(sequences)

    def on_release(self, leases: Iterable[JobLease]) -> None:
        for lease in leases:
            if lease.ending:
                self._close(lease, lease.ending.status)
            else:
                self._unexplained.put_nowait(lease)

    async def run(self, read_status: Callable[[str], Awaitable[Status | None]]) -> None:
        """Asks the store why leases were taken away. Cancelling it ends every tenure."""
        try:
            while True:
                lease = await self._unexplained.get()
                try:
                    status = await read_status(lease.job.id) or Status.CANCELLED
                except Exception:  # no figure is worth a worker
                    status = None
                # Any other ending is the work of the job's next worker, which counts it.
                self._close(lease, status if status in (Status.CANCELLED, Status.EXPIRED) else None)
        finally:
            for lease in list(self._tenures):
                self._close(lease, lease.ending.status if lease.ending else None)

    def _close(self, lease: JobLease, status: Status | None) -> None:
        """Without a status, the job goes on elsewhere."""
        tenure = self._tenures.pop(lease)
        error = lease.ending.code if lease.ending and status is Status.FAILED else ""
        if status:
            self._record_ending(lease, tenure, status, error)
        if tenure.span:
            attributes = {
                "tokenmill.worker.id": self._worker_id,
                "tokenmill.outcome": status.value if status else "handed_back",
                "tokenmill.failed_over": tenure.failed_over,
                "tokenmill.resumed_tokens": tenure.tokens_at_claim,
                "gen_ai.usage.input_tokens": _prompt_tokens(lease.job),
                "gen_ai.usage.output_tokens": lease.generated_tokens - tenure.tokens_at_claim,
            }
            fault = lease.fault.code if lease.fault else ""
            tenure.span.end({**_describe(lease.job), **attributes}, error=error or fault)

    def _record_ending(self, lease: JobLease, tenure: _Tenure, status: Status, error: str) -> None:
        job, age, first = lease.job, _age(lease.job), tenure.first_token_seconds
        self.stats.endings[status] += 1
        if status is Status.COMPLETED:
            self.stats.end_to_end_seconds[job.lane].observe(age)
        fields = {
            "status": status,
            "error": error or None,
            "tenant": job.tenant,
            "lane": job.lane,
            "prompt_tokens": _prompt_tokens(job),
            "output_tokens": lease.generated_tokens,
            "first_token_seconds": first and round(first, 4),
            "seconds": round(age, 4),
            "trace_id": job.traceparent[3:35] or None,
        }
        logger.log(
            logging.WARNING if error else logging.INFO,
            "job %s %s after %.2f s, with %d prompt and %d output tokens",
            job.id,
            f"{status} ({error})" if error else status,
            age,
            fields["prompt_tokens"],
            lease.generated_tokens,
            extra={"fields": fields},
        )


def _age(job: Job) -> float:
    """It was stamped by the front end, whose clock may be ahead."""
    return max(time.time() - job.created_at, 0.0)


def _prompt_tokens(job: Job) -> int:
    return sum(map(len, job.prompts))


def _describe(job: Job) -> dict[str, str]:
    return {
        "tokenmill.job.id": job.id,
        "tokenmill.lane": job.lane.value,
        "gen_ai.request.model": job.model,
    }
