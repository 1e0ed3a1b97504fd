"""Builds engines and jobs, runs them to the end, and checks that every log is well formed."""

from collections import defaultdict

from harness.scripted import ScriptedModel
from tokenmill.events import Ended, Finished, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill.params import SamplingParams
from tokenmill_worker.engine.batching import BatchingEngine
from tokenmill_worker.sampling.sampler import create_sampler


def make_engine(card, model=None, sampler=None, **options):
    defaults = {"context_length": card.context_length, "max_batch": 8, "max_step_tokens": 64}
    return BatchingEngine(
        model or ScriptedModel(card, num_blocks=256),
        sampler or create_sampler(card),
        tokenizer=card.tokenizer,
        eos_token_ids=card.eos_token_ids,
        **defaults | options,
    )


def make_job(card, *prompts, id="job", tenant="default", cache_salt="", **params):
    """Each prompt is text or token ids."""
    encoded = [
        card.tokenizer.encode(prompt, add_special_tokens=False)
        if isinstance(prompt, str)
        else list(prompt)
        for prompt in prompts
    ]
    sampling = SamplingParams(**{"max_tokens": 12, "seed": 0} | params)
    return Job(id=id, prompts=encoded, params=sampling, tenant=tenant, cache_salt=cache_salt)


class Run:
    """Collects the logs of one engine."""

    def __init__(self, engine):
        self.engine = engine
        self.jobs = {}
        self.logs = defaultdict(list)

    def add(self, job, log=(), priority=0):
        self.jobs[job.id] = job
        self.logs[job.id] = list(log)
        self.engine.add(job, log, priority)
        return self

    def step(self, count=1):
        for _ in range(count):
            for job_id, event in self.engine.step():
                self.logs[job_id].append(event)
        return self

    def has_ended(self, job_id):
        return bool(self.logs[job_id]) and isinstance(self.logs[job_id][-1], Ended)

    def finish(self):
        for _ in range(20_000):
            if all(map(self.has_ended, self.jobs)):
                break
            self.step()
        for job in self.jobs.values():
            check_log(job, self.logs[job.id])
        assert self.engine.step() == []
        stats = self.engine.stats
        assert (stats.running_sequences, stats.waiting_sequences, stats.kv_usage) == (0, 0, 0)
        return self.logs


def run_all(engine, jobs):
    run = Run(engine)
    for job in jobs:
        run.add(job)
    return run.finish()


def run_one(engine, job, log=()):
    return Run(engine).add(job, log).finish()[job.id]


def check_log(job, log):
    *body, ending = log
    assert isinstance(ending, Ended)
    prefilled, finished = set(), set()
    for event in body:
        if isinstance(event, Prefilled):
            assert event.prompt not in prefilled
            prefilled.add(event.prompt)
            continue
        assert event.choice // job.params.n in prefilled
        assert event.choice not in finished
        if isinstance(event, Finished):
            finished.add(event.choice)
    if ending.status is Status.COMPLETED:
        assert finished == set(range(job.num_choices))


def tokens_of(log, choice=0):
    return [event for event in log if isinstance(event, Token) and event.choice == choice]


def ids_of(log, choice=0):
    return [token.token_id for token in tokens_of(log, choice)]


def text_of(log, choice=0):
    return "".join(token.text for token in tokens_of(log, choice))


def finish_of(log, choice=0):
    [event] = [each for each in log if isinstance(each, Finished) and each.choice == choice]
    return event.reason, event.stop


def content_of(log):
    """All of a log but what scheduling may change: the interleaving, and the cached tokens."""
    content = defaultdict(list)
    for event in log:
        if isinstance(event, Prefilled):
            content["prompt", event.prompt].append(event.logprobs)
        else:
            content[getattr(event, "choice", "end")].append(event)
    return dict(content)


class Recorder:
    """A model that notes the batches that it is given."""

    def __init__(self, model):
        self.num_blocks, self.block_size = model.num_blocks, model.block_size
        self.batches = []
        self._model = model

    def forward(self, batch):
        self.batches.append(batch)
        return self._model.forward(batch)

    @property
    def num_tokens(self):
        return sum(len(batch.token_ids) for batch in self.batches)
