"""Which worker and which tenant get the next job, beside release 1."""

import asyncio
import json
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import uvloop

from benchmarks.fleets import contender
from benchmarks.turns import print_table

_TRACE_BLOCK, _BLOCK, _SPEED_UP = 512, 16, 10
_STEP_SECONDS, _STEP_TOKENS, _CACHE_TOKENS = 0.01, 128, 2**17
_SIZES = {"large": (400, 200), "small": (40, 20)}
_SHARE_SECONDS = 20


class Served(NamedTuple):
    reusable_tokens: int
    """Of its prompt, what an earlier request has had."""
    prompt_tokens: int
    cached_tokens: int
    first_token_ms: float


def affinity(trace: Path | None = None) -> None:
    """Conversations on three workers. A step of up to 128 tokens takes 10 ms."""
    loads: dict[str, Callable[[aiohttp.ClientSession], Awaitable[list[Served]]]]
    loads = {"18 conversations of 5 turns": _converse}
    if trace:
        loads[trace.name] = partial(_replay, list(map(json.loads, trace.read_text().splitlines())))
    rows = []
    for name, load in loads.items():
        for is_release in (False, True):
            with contender(is_release=is_release) as it:
                it.start_api()
                for _ in range(3):
                    sizes = {"max_step_tokens": _STEP_TOKENS, "kv_cache_tokens": _CACHE_TOKENS}
                    it.start_worker(step_seconds=_STEP_SECONDS, **sizes)
                served = uvloop.run(_with_session(it.fleet.api.url, load))
            reusable, prompts, cached, _ = map(sum, zip(*served, strict=True))
            found = sum(min(each.cached_tokens, each.reusable_tokens) for each in served)
            waits = [each.first_token_ms for each in served]
            shares = (f"{found / reusable:.0%}", f"{cached / prompts:.0%}")
            times = (statistics.mean(waits), statistics.quantiles(waits, n=10)[-1])
            rows.append((name, "No (release 1)" if is_release else "Yes", *shares, *times))
    hits = ("Reusable tokens found", "Prompt tokens cached")
    print_table(("Load", "Affinity", *hits, "First token, mean ms", "p90"), rows)


def fairness() -> None:
    """Two tenants with 24 clients each, on 8 places. One's requests are ten times as large."""
    rows = []
    for name, settings in {"Release 1": {}, "Today": {}, "3 shards": {"shards": 3}}.items():
        with contender(is_release=name == "Release 1") as it:
            it.start_api()
            it.start_paced_workers(1, 0.002, 8)
            api = it.start_api(api_keys=[f"{tenant}:{tenant}" for tenant in _SIZES], **settings)
            tokens = uvloop.run(_with_session(api.url, _compete))
        rows.append((name, tokens["large"], tokens["small"], tokens["large"] / tokens["small"]))
    print_table(("Fleet", "Large requests, tokens", "Small requests, tokens", "Ratio"), rows)


async def _with_session(url: str, load: Callable[[aiohttp.ClientSession], Awaitable[Any]]) -> Any:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:
        return await load(session)


async def _stream(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], reusable_tokens: int
) -> tuple[Served, str]:
    asked = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    began, waits, text = time.monotonic(), [], ""
    async with session.post(url, json=body | asked | {"temperature": 0}) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                for choice in chunk["choices"]:
                    text += choice.get("delta", {}).get("content") or ""
                    if choice.get("token_ids"):
                        waits.append(1000 * (time.monotonic() - began))
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Served(reusable_tokens, usage["prompt_tokens"], cached, waits[0]), text


async def _converse(session: aiohttp.ClientSession) -> list[Served]:
    async def talk(number: int) -> list[Served]:
        draw, messages, served = random.Random(number), [], list[Served]()
        for _ in range(5):
            await asyncio.sleep(draw.uniform(0, 1))
            words = draw.choices(["mill", "river", "stone", "wheel", "grain", "water"], k=200)
            messages.append({"role": "user", "content": " ".join(words)})
            body = {"messages": messages, "max_tokens": 16}
            earlier = served[-1].prompt_tokens if served else 0
            turn, text = await _stream(session, "/v1/chat/completions", body, earlier)
            messages.append({"role": "assistant", "content": text})
            served.append(turn)
        return served

    return [turn for turns in await asyncio.gather(*map(talk, range(18))) for turn in turns]


async def _replay(rows: list[dict[str, Any]], session: aiohttp.ClientSession) -> list[Served]:
    """A row has an arrival in ms, two lengths, and an id for each block of its prompt."""
    seen: set[int] = set()

    async def send(row: dict[str, Any]) -> Served:
        await asyncio.sleep(row["timestamp"] / 1000 / _SPEED_UP)
        blocks = (
            random.Random(id_).choices(range(1000, 40_000), k=_BLOCK) for id_ in row["hash_ids"]
        )
        prompt = [token for block in blocks for token in block]
        reusable = _BLOCK * len(seen.intersection(row["hash_ids"]))
        seen.update(row["hash_ids"])
        length = math.ceil(row["output_length"] * _BLOCK / _TRACE_BLOCK)
        body = {"prompt": prompt, "max_tokens": length}
        return (await _stream(session, "/v1/completions", body, reusable))[0]

    return await asyncio.gather(*map(send, rows))


async def _compete(session: aiohttp.ClientSession) -> Counter[str]:
    tokens = Counter[str]()

    async def client(tenant: str) -> None:
        prompt_tokens, max_tokens = _SIZES[tenant]
        while True:
            prompt = random.choices(range(1000, 40_000), k=prompt_tokens)
            body = {"prompt": prompt, "max_tokens": max_tokens}
            headers = {"authorization": f"Bearer {tenant}"}
            async with session.post("/v1/completions", json=body, headers=headers) as response:
                tokens[tenant] += (await response.json())["usage"]["total_tokens"]

    clients = [asyncio.create_task(client(tenant)) for _ in range(24) for tenant in _SIZES]
    failed, _ = await asyncio.wait(clients, timeout=_SHARE_SECONDS)
    for each in failed:
        each.result()
    for each in clients:
        each.cancel()
    return tokens
