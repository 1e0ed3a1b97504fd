"""What tokens cost the store, beside release 1 and over three shards."""

import asyncio
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.product import cpu_seconds
from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from harness.cluster import Cluster
from harness.fleet import Fleet
from harness.processes import Process
from harness.redis_server import RedisServer
from harness.release import RELEASE, Release, run_python, unpack_release
from harness.waiting import wait_for
from tokenmill.catalog import open_model

_ROOT = Path(__file__).parents[1]
_JOBS, _PROMPT_TOKENS, _OUTPUT_TOKENS, _WAVES = 128, 128, 256, 3
_GPU_STEP_SECONDS = 0.01
_IDLE_SECONDS = 20


def store_load() -> None:
    """128 jobs at a time, of 256 tokens each: output tokens a second of the store's processor."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, RELEASE)).mkdir()
        if not unpack_release(source):
            raise RuntimeError(f"this checkout has no commit {RELEASE}")
        for is_paced in (False, True):
            with (
                _fleet(Path(name, f"now-{is_paced}"), None, is_paced) as now,
                _fleet(Path(name, f"then-{is_paced}"), source, is_paced) as then,
            ):
                for way in ("streamed", "background"):
                    fleets = {"now": now, "then": then}
                    found = in_turns({k: partial(_cost, it, way) for k, it in fleets.items()})
                    new, old = found["now"], found["then"]
                    rates = (new["rate"], old["rate"], new["rate"] / old["rate"])
                    engine = "Paced" if is_paced else "Built-in"
                    rows.append((engine, way, new["pace"], *rates, new["kib"], old["kib"]))
                idle = _idle_share(now.store)
    headings = ("Engine", "Jobs", "Tokens/s a job", "Tokens a core-second", "Release 1", "Ratio")
    print_table((*headings, "KiB an ended job", "Release 1"), rows)
    print(f"With an idle worker and a front end: {idle:.2%} of a core\n")


def shards() -> None:
    """The same load on a cluster of three stores, from three paced workers."""
    rows, card = [], open_model(MODEL)
    for count in (1, 3):
        with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
            cluster.wait_until_up()
            with Fleet(Path(name), card, redis_url=cluster.url) as fleet:
                fleet.start_api(shards=count)
                _start_paced_workers(fleet, _ROOT, 3)
                for way in ("streamed", "background"):
                    seconds = _spend(fleet, way, cluster.primaries, waves=3 * _WAVES)
                    shares = (f"{each / sum(seconds):.0%}" for each in sorted(seconds)[::-1])
                    tokens = 3 * _WAVES * _JOBS * _OUTPUT_TOKENS
                    rows.append((count, way, *shares, tokens / max(seconds)))
    headings = ("Busiest store's share", "Second", "Third", "Tokens a core-second of the busiest")
    print_table(("Shards", "Jobs", *headings), rows)


@contextmanager
def _fleet(folder: Path, release: Path | None, is_paced: bool) -> Iterator[Fleet]:
    with Fleet(folder, open_model(MODEL)) as fleet:
        starter = Release(release, fleet) if release else fleet
        starter.start_api()
        if is_paced:
            _start_paced_workers(fleet, release or _ROOT, 1)
        else:
            starter.start_worker(max_batch=_JOBS, max_step_tokens=4096)
        yield fleet


def _start_paced_workers(fleet: Fleet, source: Path, count: int) -> None:
    program = str(_ROOT / "benchmarks/paced_worker.py")
    words = (program, fleet.model, fleet.redis_url, str(_GPU_STEP_SECONDS), str(_JOBS))
    for _ in range(count):
        fleet.others.append(Process(fleet.log_path("worker"), run_python, source, *words))
    wait_for(lambda: len(fleet.live_workers()) == count, "the workers")


def _cost(fleet: Fleet, way: str) -> Figures:
    def used_kib() -> float:
        return float(fleet.store.client.info("memory")["used_memory"]) / 1024

    began, kib = time.monotonic(), used_kib()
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
        await asyncio.sleep(number / _JOBS * _OUTPUT_TOKENS * _GPU_STEP_SECONDS)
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
    async with session.get(f"/v1/jobs/{job_id}", params={"wait": 280}) as response:
        return await response.read()
