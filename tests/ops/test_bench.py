import asyncio
import json
import random
import statistics
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tokenmill.errors import StartupError
from tokenmill_ops.bench.client import Target, TimedReply
from tokenmill_ops.bench.load import run_benchmark
from tokenmill_ops.bench.report import Percentiles, summarise
from tokenmill_ops.bench.workload import Clients, PoissonArrivals, Workload


def event(**chunk):
    return f"data: {json.dumps(chunk)}\r\n\r\n".encode()


class Peer:
    """Another vendor's server: two tokens a chunk, CRLF, comments, and writes cut in mid-line."""

    def __init__(self):
        self.bodies, self.keys = [], set()
        self.takes_token_ids = self.sends_usage = True
        self.faults = {}
        self.barrier = None
        self.in_flight = self.most_in_flight = 0

    async def models(self, request):
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        fault = self.faults.get(len(self.bodies))
        if fault == "refuse" or (isinstance(body.get("prompt"), list) and not self.takes_token_ids):
            return web.json_response({"error": {"message": "no\x1b[2J\nway"}}, status=400)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        if self.barrier and body["max_tokens"] > 1:
            await self.barrier.wait()
        self.in_flight -= 1
        response = web.StreamResponse()
        await response.prepare(request)
        stream = self.stream(body, fault)
        for start in range(0, len(stream), 50):
            await response.write(stream[start : start + 50])
            await asyncio.sleep(0)
        return response

    def stream(self, body, fault):
        text = {"delta": {"content": "ab"}} if "messages" in body else {"text": "ab"}
        stream = b": hello\r\n" + event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        stream += event(choices=[text]) * (body["max_tokens"] // 2)
        endings = {"cut": b"", "error": event(error={"message": "lost"}), "junk": b"data: {\n"}
        if fault:
            return stream + endings[fault]
        stream += event(choices=[{"finish_reason": "length"}])
        if self.sends_usage:
            usage = {"prompt_tokens": 5, "completion_tokens": body["max_tokens"]}
            stream += event(choices=[], usage=usage)
        return stream + b"data: [DONE]\r\n\r\n"


@pytest.fixture
async def peer():
    peer = Peer()
    app = web.Application()
    app.router.add_get("/v1/models", peer.models)
    app.router.add_post("/v1/completions", peer.generate)
    app.router.add_post("/v1/chat/completions", peer.generate)
    async with TestServer(app) as server:
        peer.url = str(server.make_url("/"))
        yield peer


async def bench_command(*arguments):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tokenmill_ops", "bench", *arguments, stdout=pipe, stderr=pipe
    )
    output, errors = await process.communicate()
    return process.returncode, output.decode(), errors.decode()


async def test_the_default_workload_is_exact_and_never_shares_a_first_token(peer):
    report = await run_benchmark(Target(peer.url), Workload(), [Clients(1), Clients(32)])
    prompts = [body.pop("prompt") for body in peer.bodies]
    assert {len(prompt) for prompt in prompts} == {128}
    assert len({prompt[0] for prompt in prompts}) == len(prompts) == 1 + 2 + 8 + 64
    assert peer.bodies[-1] == {
        **{"model": "first", "max_tokens": 64, "ignore_eos": True, "stream": True},
        **{"temperature": 0.8, "top_p": 0.95, "top_k": 40},
        "stream_options": {"include_usage": True},
    }
    assert [(run.requests, run.output_tokens) for run in report.runs] == [(8, 512), (64, 4096)]


async def test_a_seed_repeats_the_prompts_and_no_seed_does_not(peer):
    for seed in (0, 0, None, None):
        await run_benchmark(Target(peer.url), Workload(), [], warm_up=0, seed=seed)
    first, again, third, fourth = peer.bodies
    assert first == again != third != fourth


async def test_holds_exactly_the_stated_number_of_clients(peer):
    peer.barrier = asyncio.Barrier(120)
    workload = Workload(output_tokens=2)
    await run_benchmark(Target(peer.url), workload, [Clients(120, 240)], warm_up=0)
    assert peer.most_in_flight == 120


async def test_random_arrivals_do_not_wait_for_replies(peer):
    peer.barrier = asyncio.Barrier(10)
    report = await run_benchmark(
        Target(peer.url), Workload(), [PoissonArrivals(500, 10)], warm_up=0
    )
    assert (peer.most_in_flight, report.runs[0].failed) == (10, 0)


def test_random_arrivals_have_exponential_pauses():
    offsets = PoissonArrivals(4, 5000).offsets(random.Random(0))
    pauses = [offsets[index] - offsets[index - 1] for index in range(1, 5000)]
    assert statistics.mean(pauses) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(pauses) == pytest.approx(0.25, rel=0.05)


async def test_falls_back_to_text_and_to_counting_chunks(peer):
    peer.takes_token_ids = peer.sends_usage = False
    report = await run_benchmark(Target(peer.url), Workload(), [Clients(2, 3)])
    assert (report.prompt_kind, report.runs[0].output_tokens) == ("text", 3 * 32)


async def test_a_server_that_refuses_the_workload_is_one_clear_error(peer):
    peer.faults = {1: "refuse", 2: "refuse"}
    with pytest.raises(StartupError, match=r"first request: HTTP 400: no \[2J way$"):
        await run_benchmark(Target(peer.url), Workload(), [Clients(1)])


def test_figures_come_from_the_requests_that_succeeded():
    replies = [TimedReply(10, [10 + wait, 20, 20.5], output_tokens=3) for wait in (1, 2, 3, 4)]
    failed = TimedReply(10, [99], output_tokens=1, failure="lost")
    run = summarise(Clients(5), [*replies, failed], seconds=6)
    assert (run.output_tokens_per_second, run.failed, run.failures) == (2, 1, {"lost": 1})
    assert run.time_to_first_token_ms == Percentiles(2000, 4000)
    assert run.token_gap_ms == Percentiles(500, 9000)


async def test_the_command_prints_json(peer):
    status, output, errors = await bench_command(
        *("--url", f"{peer.url}v1", "--clients=1,2", "--requests=2", "--format=json"),
        *("--endpoint=chat", "--logprobs=0", "--api-key=secret", "--model=second"),
        *("--extra-body", '{"top_k": null, "min_p": 0}'),
    )
    assert (status, errors, peer.keys) == (0, "", {"Bearer secret"})
    assert [run["clients"] for run in json.loads(output)["runs"]] == [1, 2]
    assert "secret" not in output
    expected = {"model": "second", "logprobs": True, "top_logprobs": 0, "min_p": 0, "top_k": "gone"}
    assert {name: peer.bodies[-1].get(name, "gone") for name in expected} == expected


async def test_the_command_reports_every_kind_of_failure(peer):
    peer.faults = {2: "refuse", 3: "cut", 4: "error", 5: "junk"}
    status, output, errors = await bench_command("--url", peer.url, "--clients=1", "--warm-up=0")
    assert status == 1
    assert output.splitlines()[-1].split()[:4] == ["1", "client", "8", "4"]
    causes = ("HTTP 400", "without a finish reason", "in the stream: lost", "DecodeError")
    assert all(cause in line for cause, line in zip(causes, errors.splitlines(), strict=True))
