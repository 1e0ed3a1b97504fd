"""The attached engine: it runs jobs as calls to another server, on an event loop of its own."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from tokenmill.catalog import ModelCard
from tokenmill.events import Ended, Event, Finished, Prefilled, Token
from tokenmill.jobs import Job
from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.cache_use import CacheUse
from tokenmill_worker.attached.calls import CallMaker
from tokenmill_worker.attached.choice import JobContext
from tokenmill_worker.attached.monitor import Monitor
from tokenmill_worker.attached.places import RunningJob, share_places
from tokenmill_worker.attached.rules import JobRules
from tokenmill_worker.interface import Capacity, EngineStats
from tokenmill_worker.sampling.structured import GrammarCompiler
from tokenmill_worker.text.output import OutputRules
from tokenmill_worker.text.replay import JobOutputs

_IDLE_STEP_SECONDS = 0.25
# The tokens of one forward pass come one by one, and cost the store less if they go together.
_GATHER_SECONDS = 0.004


class AttachedEngine:
    """Implements `interface.RemoteEngine`. It is made on the loop that makes its calls."""

    def __init__(
        self,
        adapter: Adapter,
        monitor: Monitor,
        card: ModelCard,
        grammars: GrammarCompiler,
        capacity: Capacity,
    ) -> None:
        self.capacity = capacity
        self.stats = EngineStats()
        self._adapter = adapter
        self._monitor = monitor
        self._card = card
        self._grammars = grammars
        self._loop = asyncio.get_running_loop()
        self._watching = self._loop.create_task(monitor.run())
        self._events: deque[tuple[JobOutputs, Event]] = deque()
        self._is_step_due = threading.Event()
        # The stepping thread's. A job that is added again has other outputs than its old events.
        self._outputs: dict[str, JobOutputs] = {}
        self._cache_use = CacheUse(adapter.shares_prefixes)
        # The loop's.
        self._jobs: dict[JobOutputs, RunningJob] = {}
        self._is_sharing_due = False
        self._gathering: asyncio.TimerHandle | None = None

    @property
    def lost(self) -> Future[str]:
        return self._monitor.lost

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        self.abort(job.id)
        if log and isinstance(log[-1], Ended):
            return
        rules = OutputRules(job.params, self._card.tokenizer, self._card.eos_token_ids)
        outputs = JobOutputs(job, rules, self.capacity.max_model_len)
        self._events.extend((outputs, finished) for finished in outputs.replay(log))
        self._cache_use.add(job, log)
        self._outputs[job.id] = outputs
        self._loop.call_soon_threadsafe(self._start, outputs, priority)

    def abort(self, job_id: str) -> None:
        if outputs := self._outputs.pop(job_id, None):
            self._cache_use.remove(job_id)
            self._loop.call_soon_threadsafe(self._stop, outputs)
            self._measure()

    def step(self) -> list[tuple[str, Event]]:
        self._is_step_due.wait(_IDLE_STEP_SECONDS)
        self._is_step_due.clear()
        events, generated_before = [], self.stats.generated_tokens
        for _ in range(len(self._events)):
            outputs, event = self._events.popleft()
            if self._outputs.get(job_id := outputs.job.id) is outputs:
                events.append((job_id, event))
                self._count(outputs.job, event)
        self.stats.steps += self.stats.generated_tokens > generated_before
        self._measure()
        return events

    def interrupt(self) -> None:
        self._is_step_due.set()

    def _count(self, job: Job, event: Event) -> None:
        stats = self.stats
        self._cache_use.count(job.id, event)
        if type(event) is Token:
            stats.generated_tokens += 1
            stats.logprob_rows += event.logprobs is not None
        elif type(event) is Prefilled:
            stats.prompt_tokens += len(job.prompts[event.prompt])
            stats.cached_prompt_tokens += event.cached_tokens
            stats.logprob_rows += len(event.logprobs or ())
        elif type(event) is Finished:
            stats.cached_prompt_tokens += event.cached_tokens
        else:
            self.abort(job.id)

    def _measure(self) -> None:
        used, total = self._cache_use.num_tokens, self.capacity.tokens
        self.stats.kv_usage, self.stats.free_tokens = min(used / total, 1.0), total - used

    def _start(self, outputs: JobOutputs, priority: int) -> None:
        job, adapter = outputs.job, self._adapter
        max_bias = 0 if "logit_bias" in self.capacity.refusals else adapter.max_bias
        context = JobContext(
            job,
            adapter,
            CallMaker(job, adapter, max_bias),
            JobRules(job.params, self._card, self._grammars),
            outputs.prefilled,
            partial(self._emit, outputs),
            self._monitor.confirm,
        )
        self._jobs[outputs] = RunningJob(context, outputs, priority, self._share_soon)
        self._share_soon()

    def _stop(self, outputs: JobOutputs) -> None:
        self._jobs.pop(outputs).stop()
        self._share_soon()

    def _share_soon(self) -> None:
        if not self._is_sharing_due:
            self._is_sharing_due = True
            self._loop.call_soon(self._share)

    def _share(self) -> None:
        self._is_sharing_due = False
        shares = share_places(self._jobs.values(), self.capacity.sequences)
        self.stats.preemptions += sum(job.use(share) for job, share in shares)
        running = self.stats.running_sequences = sum(share for _, share in shares)
        self.stats.waiting_sequences = sum(job.num_unfinished for job, _ in shares) - running

    def _emit(self, outputs: JobOutputs, event: Event) -> None:
        self._events.append((outputs, event))
        if len(self._events) >= self.stats.running_sequences:
            if self._gathering:
                self._gathering.cancel()
            self._end_step()
        elif self._gathering is None:
            self._gathering = self._loop.call_later(_GATHER_SECONDS, self._end_step)

    def _end_step(self) -> None:
        self._gathering = None
        if not self._is_step_due.is_set():
            self._is_step_due.set()
