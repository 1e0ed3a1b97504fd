"""What tokens cost the store, beside release 1 and over three shards."""

import asyncio
import random
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.fleets import contender
from benchmarks.product import cpu_seconds
from benchmarks.turns import Figures, in_turns, print_table
from harness.cluster import Cluster
from harness.fleet import Fleet
from harness.redis_server import RedisServer

_JOBS, _PROMPT_TOKENS, _OUTPUT_TOKENS, _WAVES = 128, 128, 256, 3
_GPU_STEP_SECONDS = 0.01
_STAGGER_SECONDS = _OUTPUT_TOKENS * _GPU_STEP_SECONDS
_IDLE_SECONDS = 15


def store_load() -> None:
    """128 jobs at a time, of 256 tokens each: output tokens a second of the store's processor."""
    rows = []
    for engine in ("Built-in", "Paced"):
        with contender() as now, contender(is_release=True) as then:
            for it in (now, then):
                it.start_api()
                if engine == "Paced":
                    it.start_paced_workers(1, _GPU_STEP_SECONDS, _JOBS)
                else:
                    it.start_worker(step_seconds=0.02, max_batch=_JOBS, max_step_tokens=4096)
            for way in ("streamed", "background"):
                fleets = {"now": now.fleet, "then": then.fleet}
                found = in_turns({name: partial(_cost, it, way) for name, it in fleets.items()})
                new, old = found["now"], found["then"]
                rates = (new["rate"], old["rate"], new["rate"] / old["rate"])
                rows.append((engine, way, new["pace"], *rates, new["kib"], old["kib"]))
            if "WARNING" in now.fleet.api.log:
                raise RuntimeError(now.fleet.api.log)
            if engine == "Paced":
                idle = _idle_share(now.fleet.store)
    headings = ("Engine", "Jobs", "Tokens/s a job", "Tokens a core-second", "Release 1", "Ratio")
    print_table((*headings, "KiB an ended job", "Release 1"), rows)
    print(f"With an idle worker and a front end: {idle:.2%} of a core\n")


def shards() -> None:
    """The same load on a cluster of three stores, from three paced workers."""
    rows = []
    for count in (1, 3):
        with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
            cluster.wait_until_up()
            with contender(redis_url=cluster.url) as it:
                it.start_api(shards=count)
                it.start_paced_workers(3, _GPU_STEP_SECONDS, _JOBS)
                for way in ("streamed", "background"):
                    seconds = _spend(it.fleet, way, cluster.primaries, 2 * _WAVES)
                    shares = (f"{each / sum(seconds):.0%}" for each in sorted(seconds)[::-1])
                    tokens = 2 * _WAVES * _JOBS * _OUTPUT_TOKENS
                    rows.append((count, way, *shares, tokens / max(seconds)))
    headings = ("Busiest store's share", "Second", "Third", "Tokens a core-second of the busiest")
    print_table(("Shards", "Jobs", *headings), rows)


def _cost(fleet: Fleet, way: str) -> Figures:
    def used_kib() -> float:
        return float(fleet.store.client.info("memory")["used_memory"]) / 1024

    began, kib = time.monotonic() + _STAGGER_SECONDS, used_kib()
    [seconds] = _spend(fleet, way, [fleet.store], _WAVES)
    return {
        "rate": _WAVES * _JOBS * _OUTPUT_TOKENS / seconds,
        "pace": _WAVES * _OUTPUT_TOKENS / (time.monotonic() - began),
        "kib": (used_kib() - kib) / (_WAVES * _JOBS),
    }


def _idle_share(store: RedisServer) -> float:
    before = cpu_seconds(process := psutil.Process(store.process.pid))
    time.sleep(_IDLE_SECONDS)
    return (cpu_seconds(process) - before) / _IDLE_SECONDS


def _spend(fleet: Fleet, way: str, stores: Sequence[RedisServer], waves: int) -> list[float]:
    """The processor time of each store, while each of the clients sends `waves` jobs in turn."""
    processes = [psutil.Process(store.process.pid) for store in stores]
    before = list(map(cpu_seconds, processes))
    uvloop.run(_load(fleet.api.url, way, waves))
    return [cpu_seconds(each) - then for each, then in zip(processes, before, strict=True)]


async def _load(url: str, way: str, waves: int) -> None:
    async def client(session: aiohttp.ClientSession, number: int) -> None:
        # Jobs that began together would end together, and share their exchanges.
        await asyncio.sleep(number / _JOBS * _STAGGER_SECONDS)
        for _ in range(waves):
            prompt = [random.randrange(1000, 40_000) for _ in range(_PROMPT_TOKENS)]
            body = {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "ignore_eos": True}
            reply = await (_stream if way == "streamed" else _poll)(
                session, body | {"temperature": 0}
            )
            if b'"completion_tokens":%d,' % _OUTPUT_TOKENS not in reply:
                raise RuntimeError(f"the server did not do the whole job: {reply[-500:]!r}")

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*(client(session, number) for number in range(_JOBS)))


async def _stream(session: aiohttp.ClientSession, body: dict[str, object]) -> bytes:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post("/v1/completions", json=streamed) as response:
        return await response.read()


async def _poll(session: aiohttp.ClientSession, body: dict[str, object]) -> bytes:
    async with session.post("/v1/jobs", json={"url": "/v1/completions", "body": body}) as response:
        job_id = (await response.json())["id"]
    poll = partial(session.get, f"/v1/jobs/{job_id}?wait=280", raise_for_status=False)
    async with poll() as response:
        if response.status != 503:
            return await response.read()
    # A 503 asks for another try. One from today's front end still fails the run, by its warning.
    async with poll() as response:
        return await response.read()
