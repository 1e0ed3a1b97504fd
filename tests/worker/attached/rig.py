"""An attached engine on a stand-in server, which runs on a thread of the test's process."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import AsyncExitStack, closing, contextmanager

import numpy as np

from harness.stand_ins.options import Options
from harness.stand_ins.registry import STAND_INS
from harness.waiting import PATIENCE_SECONDS, free_port
from tests.worker.engine.driver import Run, check_log
from tokenmill.events import Ended
from tokenmill.grammar import GrammarChecker
from tokenmill.jobs import Job
from tokenmill.params import NO_SAMPLING, PoolingParams
from tokenmill.settings import WorkerSettings
from tokenmill_worker.attached.connection import Connection
from tokenmill_worker.sampling.structured import GrammarCompiler


class Server:
    """It keeps its port from one start to the next."""

    def __init__(self, card, engine="vllm", **options):
        self.card, self.engine, self._port = card, engine, free_port()
        self.settings = {"engine": engine, "engine_url": f"http://127.0.0.1:{self._port}"}
        self._options, self._stack = options, AsyncExitStack()
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, **options):
        self.stand_in = STAND_INS[self.engine](self.card, Options(**self._options | options))
        self._run(self._stack.enter_async_context(self.stand_in.serve(self._port)))

    def kill(self):
        self._run(self._stack.aclose())

    @contextmanager
    def frozen(self):
        thawed = threading.Event()
        self._loop.call_soon_threadsafe(thawed.wait)
        try:
            yield
        finally:
            thawed.set()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@contextmanager
def attached_to(server, **settings):
    settings = WorkerSettings(**server.settings | settings)
    with closing(Connection(settings, server.card, None, settings.stall_seconds)) as connection:
        found = connection.examine(0)
        assert not [each for each in found.findings if each.verdict == "FAILED"]
        server.stand_in.bodies.clear()
        yield connection.attach(found, settings, GrammarCompiler(server.card))


class AttachedRun(Run):
    """Its steps take as long as the server does."""

    def until(self, condition, what="a condition"):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            self.step()
        return self

    def finish(self):
        self.until(lambda: all(map(self.has_ended, self.jobs)), "the jobs to end")
        for job in self.jobs.values():
            check_log(job, self.logs[job.id])
        assert self.engine.stats.kv_usage == 0
        return self.logs


def run_one(engine, job, log=()):
    return AttachedRun(engine).add(job, log).finish()[job.id]


def pooling_job(job_id, prompts, **params):
    return Job(id=job_id, prompts=prompts, params=NO_SAMPLING, pooling=PoolingParams(**params))


def pooled_by(engine, jobs):
    """Each job's log. All are added before the first step, so they share calls."""
    logs, deadline = {job.id: [] for job in jobs}, time.monotonic() + PATIENCE_SECONDS
    for job in jobs:
        engine.add(job)
    while not all(log and isinstance(log[-1], Ended) for log in logs.values()):
        assert time.monotonic() < deadline, "gave up waiting for the jobs to end"
        for job_id, event in engine.step():
            logs[job_id].append(event)
    return logs


def greedy_reply(model, card, prompt, params):
    """By the order of docs/sampling.md, with the whole output in view at every token."""
    matcher = params.grammar and GrammarChecker(card).compile(params.grammar)
    stop_ids, output = [*card.eos_token_ids, *params.stop_token_ids], []
    while len(output) < params.max_tokens and not set(output[-1:]) & set(stop_ids):
        logits = model.logits(prompt + output)
        for token_id, bias in params.logit_bias.items():
            logits[token_id] += bias
        seen, penalty = list({*prompt, *output}), params.repetition_penalty
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        for token_id, count in Counter(output).items():
            logits[token_id] -= count * params.frequency_penalty + params.presence_penalty
        if params.allowed_token_ids:
            logits[np.setdiff1d(np.arange(len(logits)), params.allowed_token_ids)] = -np.inf
        if matcher:
            logits[np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0] = -np.inf
        if len(output) < params.min_tokens:
            logits[stop_ids] = -np.inf
        for *start, last in params.bad_words:
            if output[max(len(output) - len(start), 0) :] == start:
                logits[last] = -np.inf
        output.append(int(logits.argmax()))
        if matcher:
            matcher.consume_token(output[-1])
    return output
