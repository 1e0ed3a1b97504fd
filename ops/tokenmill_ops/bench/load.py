"""Runs a workload against a server under one load after another."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from tokenmill.errors import StartupError
from tokenmill_ops.bench.client import Client, Target, TimedReply, connect
from tokenmill_ops.bench.report import Report, Run, summarise
from tokenmill_ops.bench.workload import (
    Clients,
    Load,
    Prompt,
    Workload,
    text_prompts,
    token_prompts,
)


async def run_benchmark(
    target: Target,
    workload: Workload,
    loads: Sequence[Load],
    *,
    warm_up: int = 2,
    seed: int | None = None,
) -> Report:
    """Measures each load in turn. No prompt is sent twice, so no prefix cache helps.

    Raises StartupError if the server cannot answer the workload at all. Requests that fail later
    are counted in the report.
    """
    seed = random.SystemRandom().randrange(2**32) if seed is None else seed
    generator = random.Random(seed)
    async with connect(target) as client:
        model = target.model or await client.first_model()
        prompt_kind, prompts = await _choose_prompts(client, workload, model, generator)
        bodies = (msgspec.json.encode(workload.body(model, prompt)) for prompt in prompts)
        await _closed_loop(client, workload.path, list(itertools.islice(bodies, warm_up)), warm_up)
        runs = [await _measure(client, workload.path, bodies, load, generator) for load in loads]
    return Report(model, workload, prompt_kind, seed, runs)


async def _choose_prompts(
    client: Client, workload: Workload, model: str, generator: random.Random
) -> tuple[str, Iterator[Prompt]]:
    """Token ids if the server takes them, else text. One short request finds out."""
    kinds = {"token ids": token_prompts, "text": text_prompts}
    if workload.endpoint == "chat":
        del kinds["token ids"]
    probe = replace(workload, output_tokens=1)
    for kind, make_prompts in kinds.items():
        prompts = make_prompts(workload.prompt_tokens, generator)
        body = msgspec.json.encode(probe.body(model, next(prompts)))
        reply = await client.stream(probe.path, body)
        if reply.failure is None:
            return kind, prompts
        if reply.status not in (400, 422, 500):
            break
    raise StartupError(f"the server did not answer a first request: {reply.failure}")


async def _measure(
    client: Client, path: str, bodies: Iterator[bytes], load: Load, generator: random.Random
) -> Run:
    encoded = list(itertools.islice(bodies, load.num_requests))  # before the clock starts
    started_at = time.perf_counter()
    if isinstance(load, Clients):
        replies = await _closed_loop(client, path, encoded, load.count)
    else:
        replies = await _open_loop(client, path, encoded, load.offsets(generator))
    return summarise(load, replies, time.perf_counter() - started_at)


async def _closed_loop(
    client: Client, path: str, bodies: list[bytes], num_clients: int
) -> list[TimedReply]:
    unsent = iter(bodies)

    async def send_in_turn() -> list[TimedReply]:
        return [await client.stream(path, body) for body in unsent]

    by_client = await asyncio.gather(*(send_in_turn() for _ in range(num_clients)))
    return list(itertools.chain.from_iterable(by_client))


async def _open_loop(
    client: Client, path: str, bodies: list[bytes], offsets: list[float]
) -> list[TimedReply]:
    started_at = time.perf_counter()

    async def send_at(due_at: float, body: bytes) -> TimedReply:
        await asyncio.sleep(due_at - time.perf_counter())
        # Latency counts from when the request was due, so that a late client hides none of it.
        return await client.stream(path, body, sent_at=min(due_at, time.perf_counter()))

    arrivals = zip(offsets, bodies, strict=True)
    return await asyncio.gather(*(send_at(started_at + offset, body) for offset, body in arrivals))
