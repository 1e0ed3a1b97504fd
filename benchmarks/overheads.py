"""What logprobs, the queue and speculation cost or gain."""

import itertools
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import httpx

from benchmarks.product import STANDARD, measure, serving
from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from tokenmill.catalog import open_model
from tokenmill.events import Ended
from tokenmill.jobs import Job
from tokenmill.params import SamplingParams
from tokenmill.settings import WorkerSettings
from tokenmill_ops.bench.workload import Clients, token_prompts
from tokenmill_worker.engine.build import build_engine
from tokenmill_worker.interface import Engine

_PASSAGE = (
    "The mill stood where the valley narrowed, and for two centuries nobody in the village had "
    "needed a clock, because the wheel began to turn at dawn and stopped when the light failed. "
    "Farmers brought barley down the north road in autumn, and waited under the chestnut trees "
    "while their sacks were weighed. The miller kept his accounts in chalk on the back of a door. "
    "When the railway came, cheap flour arrived from the coast, and one family after another found "
    "reasons to stay at home. His daughter understood sooner than he did what this meant. She "
    "borrowed money from an uncle, ordered a dynamo from a catalogue, and spent a wet spring "
    "running copper wire from roof to roof. On the first evening of June she opened the sluice, "
    "and eleven kitchens were suddenly bright. Some people complained that the lamps hummed, or "
    "that they showed the dust. Yet by winter there was a list of names waiting to be connected, "
    "written, as her father insisted, in chalk."
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Give me some advice for a first day at a new job.",
    "Write a short story about a lighthouse keeper.",
    "How does a bicycle stay upright?",
)


def logprobs() -> None:
    """Five logprobs on none, one and all of 8 concurrent requests."""
    prompts = token_prompts(STANDARD.prompt_tokens, random.Random())
    with serving() as http:

        def wave(num_asking: int) -> Figures:
            """In step, so that each wave has the same batches."""
            workloads = [
                replace(STANDARD, logprobs=5 if i < num_asking else None) for i in range(8)
            ]
            bodies = [workload.body(MODEL, next(prompts)) for workload in workloads]
            started = time.perf_counter()
            with ThreadPoolExecutor(8) as clients:
                for reply in clients.map(lambda b: http.post("/v1/completions", json=b), bodies):
                    reply.raise_for_status()
            return {"rate": 8 * STANDARD.output_tokens / (time.perf_counter() - started)}

        waves = {f"{count} of 8": partial(wave, count) for count in (0, 1, 8)}
        results = in_turns(waves, rounds=41)  # it takes many to tell 5% from noise
    _print_rates("Requests with 5 logprobs", results)


def queue() -> None:
    """The engine alone, against the same through HTTP and Redis, at 32 clients."""
    load = Clients(32)
    engine = build_engine(open_model(MODEL, weights=True), WorkerSettings(), "cpu")
    with serving() as http:
        contenders = {
            "Bare engine": partial(_drive, engine, load, _jobs()),
            "HTTP and Redis": partial(measure, http.base_url, load),
        }
        _print_rates("32 clients", in_turns(contenders))


def speculation() -> None:
    """One client, with and without drafts."""
    copying = f"{_PASSAGE}\n\nThe same passage again, word for word:\n\n{_PASSAGE[:20]}"
    copy = {"prompt": copying, "max_tokens": 200, "temperature": 0}
    chats = [
        {"messages": [{"role": "user", "content": question}], "max_tokens": 128, "seed": seed}
        | {"temperature": 0.8, "top_p": 0.95, "top_k": 40}
        for seed, question in enumerate(_QUESTIONS)
    ]
    cases = {"Repeating a passage": ("/v1/completions", [copy])}
    cases["Plain chat"] = ("/v1/chat/completions", chats)
    with serving() as plain, serving("--speculate=ngram") as drafting:
        for name, case in cases.items():
            servers = {"--speculate off": plain, "--speculate ngram": drafting}
            contenders = {key: partial(_one_client, http, *case) for key, http in servers.items()}
            _print_rates(name, in_turns(contenders, rounds=5))


def _one_client(http: httpx.Client, path: str, bodies: list[dict[str, object]]) -> Figures:
    """A new salt each time, so that reading the prompt is part of every measurement."""
    started, tokens = time.perf_counter(), 0
    for body in bodies:
        reply = http.post(path, json=body | {"cache_salt": str(started)}).raise_for_status()
        tokens += reply.json()["usage"]["completion_tokens"]
    return {"rate": tokens / (time.perf_counter() - started)}


def _jobs() -> Iterator[Job]:
    sampling = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "ignore_eos": True}
    for number, prompt in enumerate(token_prompts(STANDARD.prompt_tokens, random.Random())):
        params = SamplingParams(max_tokens=STANDARD.output_tokens, seed=number, **sampling)
        yield Job(id=str(number), prompts=[prompt], params=params)


def _drive(engine: Engine, load: Clients, jobs: Iterator[Job]) -> Figures:
    unsent = iter(list(itertools.islice(jobs, load.num_requests)))
    started, before = time.perf_counter(), engine.stats.generated_tokens
    free, unfinished = load.count, load.num_requests
    while unfinished:
        for job in itertools.islice(unsent, free):
            engine.add(job)
        free = sum(isinstance(event, Ended) for _, event in engine.step())
        unfinished -= free
    return {"rate": (engine.stats.generated_tokens - before) / (time.perf_counter() - started)}


def _print_rates(heading: str, results: dict[str, Figures]) -> None:
    first = next(iter(results.values()))["rate"]
    rows = ((name, each["rate"], f"{each['rate'] / first:.3f}") for name, each in results.items())
    print_table((heading, "Output tokens/s", "Ratio"), rows)
