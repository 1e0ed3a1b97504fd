"""The batching engine. A step schedules, runs the model, samples and detokenises."""

import itertools
import time
from collections import abc
from concurrent.futures import FIRST_COMPLETED, wait

from tokenmill.events import Ended, Event, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill.tokenizer import Tokenizer
from tokenmill_worker.engine.checks import check_prompts, too_large
from tokenmill_worker.engine.choices import Choice, Progress
from tokenmill_worker.engine.overlap import Overlap
from tokenmill_worker.engine.passes import Forward, Results, Work
from tokenmill_worker.interface import Capacity, EngineStats
from tokenmill_worker.model.interface import Model
from tokenmill_worker.sampling.interface import Deferred, Outcome, RowFailure, Sampler
from tokenmill_worker.scheduling.blocks import BlockPool
from tokenmill_worker.scheduling.scheduler import Scheduler
from tokenmill_worker.scheduling.sequence import Group, Sequence
from tokenmill_worker.speculation.propose import NgramProposer, max_drafting_tokens
from tokenmill_worker.speculation.verify import verify
from tokenmill_worker.text.output import OutputRules

_GRAMMAR_POLL_SECONDS = 0.001
_IDLE_STEP_SECONDS = 0.005  # a new job waits for a step's end, and each end calls the store


class BatchingEngine:
    """Implements `interface.Engine` on a model with a paged KV cache."""

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        *,
        tokenizer: Tokenizer,
        eos_token_ids: abc.Iterable[int],
        context_length: int,
        max_batch: int,
        max_step_tokens: int,
        speculate: bool = False,
        overlap: bool = False,
        prompt_tokens_per_stream: int = 0,
    ) -> None:
        """`overlap` launches each pass a step ahead. It pays if the model runs beside the host."""
        self._open_slot = getattr(sampler, "open_deferrable", sampler.open)
        self._forward = Forward(model, sampler)
        self._tokenizer = tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        self._context_length = context_length
        self._speculate = speculate
        self._max_drafting_tokens = max_drafting_tokens(max_step_tokens)
        self._pool = BlockPool(model.num_blocks, model.block_size)
        self._scheduler = Scheduler(
            self._pool,
            max_batch=max_batch,
            max_step_tokens=max_step_tokens,
            short_context=getattr(model, "short_context", 0),
            prompt_tokens_per_stream=prompt_tokens_per_stream,
        )
        self._arrivals = itertools.count()
        self._jobs: dict[str, Progress] = {}
        self._choices: dict[Sequence, Choice] = {}
        # Drafts follow from the token just drawn, so a step that has them cannot be planned ahead.
        plans_ahead = overlap and not speculate
        self._overlap = (
            Overlap(self._forward, self._scheduler, self._choices) if plans_ahead else None
        )
        self._compiling: list[Choice] = []
        self._deferred: dict[Choice, Deferred] = {}
        self._events: list[tuple[str, Event]] = []
        num_tokens = model.num_blocks * model.block_size
        plugins = tuple(getattr(sampler, "plugins", ()))
        self.capacity = Capacity(self._scheduler.max_batch, num_tokens, context_length, plugins)
        self.stats = EngineStats()

    def add(self, job: Job, log: abc.Sequence[Event] = (), priority: int = 0) -> None:
        if job.id in self._jobs:
            self.abort(job.id)
        if log and isinstance(log[-1], Ended):
            return
        progress = self._jobs[job.id] = Progress(
            job,
            Group(priority, next(self._arrivals), job.cache_scope),
            OutputRules(job.params, self._tokenizer, self._eos_token_ids),
            context_length=self._context_length,
            window=self.capacity.sequences,
        )
        if failure := check_prompts(job.prompts, self._context_length):
            self._fail(progress, failure)
            return
        self._events += [(job.id, finished) for finished in progress.replay(log)]
        self._start_choices(progress)

    def abort(self, job_id: str) -> None:
        if progress := self._jobs.get(job_id):
            self._forget(progress)
        self._events = [entry for entry in self._events if entry[0] != job_id]
        self._measure()

    def step(self) -> list[tuple[str, Event]]:
        if self._compiling:
            choices, self._compiling = self._compiling, []
            for choice in choices:
                self._enqueue(choice)
        if self._deferred:
            self._draw_deferred()
        if work := self._next_work():
            for results in (self._overlap or self._forward).run(work):
                self._apply_prefill(results)
                self._apply_draws(results)
            self.stats.steps += 1
        elif self._compiling and not self._events:
            time.sleep(_GRAMMAR_POLL_SECONDS)
        elif self._deferred and not self._events:
            calls = [each.call for each in self._deferred.values()]
            wait(calls, _IDLE_STEP_SECONDS, FIRST_COMPLETED)
        self._measure()
        events, self._events = self._events, []
        return events

    def _next_work(self) -> list[Work]:
        if self._overlap and (work := self._overlap.work_in_flight()):
            return work
        work = [(self._choices[chunk.sequence], chunk) for chunk in self._scheduler.schedule()]
        if self._speculate:
            self._add_drafts(work)
        return work

    def _start_choices(self, progress: Progress) -> None:
        """Fills the job's window, and ends the job if nothing is left to fill it with."""
        job = progress.job
        while upcoming := progress.next_choice():
            index, leads = upcoming
            output = progress.take_output(index)
            prompt = job.prompts[index // job.params.n]
            unread = index // job.params.n not in progress.prefilled
            if output.finished and not unread:
                self._events.append((job.id, output.finished))
                if leads:
                    progress.release_followers(index)
                continue
            scores = unread and job.params.prompt_logprobs is not None
            sequence = Sequence(progress.group, prompt + output.token_ids, 0 if scores else None)
            if len(sequence.token_ids) > self.capacity.tokens:
                self._fail(progress, too_large(sequence, self.capacity.tokens))
                return
            slot = self._open_slot(job.params, index, prompt)
            proposer = NgramProposer(sequence.token_ids) if self._speculate else None
            choice = Choice(
                progress, index, output, sequence, slot, leads, [] if scores else None, proposer
            )
            progress.started[index] = self._choices[sequence] = choice
            self._enqueue(choice)
        if not progress.started:
            self._forget(progress)
            self._events.append((job.id, Ended(Status.COMPLETED)))

    def _enqueue(self, choice: Choice) -> None:
        if choice.closed:
            return
        if not choice.slot.ready:
            self._compiling.append(choice)
            return
        for token_id in choice.output.token_ids:
            choice.slot.advance(token_id)
        self._scheduler.add(choice.sequence)

    def _add_drafts(self, work: list[Work]) -> None:
        spare = self._max_drafting_tokens - sum(chunk.end - chunk.start for _, chunk in work)
        for choice, chunk in work:
            if spare <= 0:
                return
            if choice.leads or not choice.proposer or chunk.end < len(chunk.sequence.token_ids):
                continue
            room = self._scheduler.room_for_drafts(chunk.sequence)
            drafts = choice.proposer.propose(min(spare, room, choice.output.num_tokens_left - 1))
            if drafts and self._pool.grow(chunk.sequence, chunk.end + len(drafts)):
                chunk.drafts = drafts
                chunk.num_logit_rows += len(drafts)
                spare -= len(drafts)

    def _apply_prefill(self, results: Results) -> None:
        for choice, failure in results.failures:
            if not choice.closed:
                self._fail(choice.progress, failure)
        for choice, scores in results.scores:
            self.stats.logprob_rows += len(scores)
            if choice.prompt_logprobs is not None:
                choice.prompt_logprobs += scores
                choice.sequence.num_scored_tokens = len(choice.prompt_logprobs)
        for choice, chunk in results.read:
            if choice.closed:
                continue
            self._pool.commit(chunk.sequence, chunk.end)
            if chunk.end == len(chunk.sequence.token_ids):  # and it has no token to draw
                self._report_prompt(choice)
                self._move_on(choice)

    def _apply_draws(self, results: Results) -> None:
        trials = verify(results.trials, results.draws, self._take)
        while trials := [trial for trial in trials if not trial.owner.closed]:
            draws = self._forward.draw_again(results.logits, trials)
            trials = verify(trials, draws, self._take) if draws else []
        for trial in results.trials:
            if trial.drafts and trial.owner.proposer:
                trial.owner.proposer.record(len(trial.drafts), trial.num_accepted)
                self.stats.draft_tokens += len(trial.drafts)
                self.stats.accepted_draft_tokens += trial.num_accepted

    def _draw_deferred(self) -> None:
        due = {}
        for choice in [choice for choice in self._deferred if choice.slot.ready]:
            deferred, sequence = self._deferred.pop(choice), choice.sequence
            # One that was preempted meanwhile draws from the pass that computes it again.
            if sequence.num_computed_tokens == len(sequence.token_ids):
                due[choice] = deferred
        if not due:
            return
        if draws := self._forward.draw_deferred(due):
            for choice, draw in zip(due, draws, strict=True):
                self._take(choice, draw)
        else:
            for choice in due:  # a pass over its last token traces the fault
                choice.sequence.num_computed_tokens -= 1

    def _take(self, choice: Choice, draw: Outcome) -> bool:
        """Gives a choice its next token, and says whether it goes on at once."""
        if choice.closed:
            return False
        if isinstance(draw, RowFailure):
            self._fail(choice.progress, draw)
            return False
        sequence, led = choice.sequence, choice.leads
        # Blocks reach the prefix cache only now that sound logits have come out of them.
        self._pool.commit(sequence, len(sequence.token_ids))
        if isinstance(draw, Deferred):
            self._deferred[choice] = draw  # with no token left to compute, it sits out the steps
            return False
        self._deferred.pop(choice, None)
        if led:
            self._report_prompt(choice)
        token = Token(choice.index, draw.token_id, choice.output.push(draw.token_id), draw.logprobs)
        self._events.append((choice.progress.job.id, token))
        self.stats.generated_tokens += 1
        self.stats.logprob_rows += draw.logprobs is not None
        if choice.output.finished is None:
            sequence.token_ids.append(draw.token_id)
            choice.slot.advance(draw.token_id)
        if len(sequence.token_ids) > self.capacity.tokens:
            self._fail(choice.progress, too_large(sequence, self.capacity.tokens))
        elif led or choice.output.finished:
            self._move_on(choice)
        return not choice.closed

    def _report_prompt(self, leader: Choice) -> None:
        progress, job = leader.progress, leader.progress.job
        prompt = leader.index // job.params.n
        if prompt not in progress.prefilled:
            progress.prefilled.add(prompt)
            num_cached = leader.sequence.num_cached_tokens or 0
            self._events.append((job.id, Prefilled(prompt, num_cached, leader.prompt_logprobs)))
            self.stats.prompt_tokens += len(job.prompts[prompt])
            self.stats.cached_prompt_tokens += num_cached
        leader.leads = False
        leader.prompt_logprobs = leader.sequence.num_scored_tokens = None
        progress.release_followers(leader.index)

    def _move_on(self, choice: Choice) -> None:
        """Lets other choices start, now that this one has read its prompt or has finished."""
        if choice.output.finished:
            self._events.append((choice.progress.job.id, choice.output.finished))
            self._close(choice)
        self._start_choices(choice.progress)

    def _fail(self, progress: Progress, failure: RowFailure) -> None:
        self._forget(progress)
        self._events.append((progress.job.id, Ended(Status.FAILED, failure.code, failure.message)))

    def _forget(self, progress: Progress) -> None:
        del self._jobs[progress.job.id]
        for choice in list(progress.started.values()):
            self._close(choice)

    def _close(self, choice: Choice) -> None:
        choice.closed = True
        del choice.progress.started[choice.index], self._choices[choice.sequence]
        self._deferred.pop(choice, None)
        self._scheduler.remove(choice.sequence)
        choice.slot.close()

    def _measure(self) -> None:
        self.stats.running_sequences = self._scheduler.num_running
        self.stats.waiting_sequences = len(self._choices) - self._scheduler.num_running
        self.stats.kv_usage = 1 - self._pool.num_available / self._pool.num_blocks
        self.stats.preemptions = self._scheduler.num_preemptions
        wanted = sum(progress.num_tokens_to_start for progress in self._jobs.values())
        self.stats.free_tokens = self._pool.num_available * self._pool.block_size - wanted
