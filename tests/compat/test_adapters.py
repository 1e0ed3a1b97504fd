"""Programs written against release 1's classes whose shape has since changed."""

import asyncio
import threading
from copy import copy
from dataclasses import replace

import pytest
from tokenmill_api.batches.agenda import Agenda, Chore
from tokenmill_api.dialects.chat.request import ChatRequest
from tokenmill_api.dialects.completions.request import CompletionRequest
from tokenmill_api.dialects.responses.request import ResponseRequest
from tokenmill_api.dialects.turns import TurnRequest
from tokenmill_worker.leases import Lease, displaced, free_room

from harness.redis_server import RedisServer
from tests.api.dialects.rig import CHAT, COMPLETIONS, HELLO, JOB_ID, RESPONSES, Rig, family
from tests.shared.broker.conftest import COMPLETED, POOL, Broker
from tokenmill.broker.consumer import Room, Write
from tokenmill.broker.footprint import Footprint
from tokenmill.broker.keys import LEDGER, Kind, pool_key
from tokenmill.broker.store import Store
from tokenmill.errors import RequestError
from tokenmill.events import Finished, Token, encode_event
from tokenmill.jobs import Job
from tokenmill.params import SamplingParams
from tokenmill_api.chores.connection import connect
from tokenmill_api.chores.dispatcher import Dispatcher, Duty
from tokenmill_api.dialects.base import Dialect, Length, Request
from tokenmill_api.dialects.chat.renderer import ChatRenderer
from tokenmill_api.dialects.rendering import View, decode_view
from tokenmill_worker.interface import Capacity


class QuestionRequest(TurnRequest):
    question: str

    def prepare(self, model, history):
        talk = self.conversation(
            model, "question", [{"role": "user", "content": self.question}], None
        )
        turn = self.plan(model, talk, None)
        return self.convert(
            model,
            [turn.prompt],
            param="question",
            length=Length("limit", None, None),
            grammar=turn.grammar,
            logprobs=None,
            has_text=turn.has_text,
            view=View(version=1, syntax=turn.syntax),
        )


def test_a_request_that_converts_itself_gives_what_chat_gives():
    fields = {
        "seed": 1,
        "stop": "x",
        "guided_regex": "a+",
        "stream_options": {"include_usage": True},
    }
    dialect = Dialect("/ask", QuestionRequest, ChatRenderer)
    prepared = dialect.prepare(dialect.parse({"question": "Hello", **fields}), family())
    assert prepared == Rig(CHAT, **fields).prepared
    assert prepared == ChatRequest.parse({"messages": HELLO, **fields}).prepare(family(), [])


def test_a_parsed_request_is_an_instance_of_its_old_classes_alone():
    request = Rig(CHAT).request
    kinds = (Request, TurnRequest, ChatRequest, CompletionRequest, QuestionRequest)
    assert [isinstance(request, kind) for kind in kinds] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("url", "base", "fields"),
    [
        (CHAT, ChatRequest, {"messages": HELLO, "response_format": {"type": "json_object"}}),
        (COMPLETIONS, CompletionRequest, {"prompt": "Hello", "echo": True, "logprobs": 2}),
        (COMPLETIONS, CompletionRequest, {"prompt": "Hello", "guided_regex": "a+"}),
        (RESPONSES, ResponseRequest, {"input": "Hello", "guided_regex": "a+"}),
    ],
)
def test_a_subclass_can_override_the_conversion(url, base, fields):
    class Salted(base):
        def convert(self, *arguments, **keywords):
            return replace(super().convert(*arguments, **keywords), cache_salt="mine")

    prepared = Salted.parse({"seed": 1, **fields}).prepare(family(), [])
    assert prepared == replace(Rig(url, seed=1, **fields).prepared, cache_salt="mine")


def test_a_parsed_request_keeps_its_methods():
    request = Rig(CHAT, seed=1, n=2).request
    assert issubclass(type(request), Request)
    request = request.model_copy(update={"question": "Hello"})
    assert QuestionRequest.prepare(request, family(), []) == request.prepare(family(), [])
    with pytest.raises(RequestError, match="'n' is too high"):
        request.check_repeats(10**9)


def test_one_view_reads_every_dialects():
    assert (
        decode_view(Rig(RESPONSES, instructions="Hm").prepared.view).settings["instructions"]
        == "Hm"
    )
    assert decode_view(
        Rig(CHAT, stream_options={"include_usage": True}).prepared.view
    ).include_usage


def test_a_lease_follows_its_flags():
    job = Job(id=JOB_ID, prompts=[[1] * 10], params=SamplingParams(max_tokens=5, seed=0))
    capacity, lease = Capacity(4, 100), Lease(job, "a", 0, Footprint.of(job), True)
    assert lease.runs_alone and free_room([lease], capacity)[0].sequences == 0
    lease.record(Token(0, 1, "a"))
    assert (lease.runs_alone, lease.usage(capacity)) == (False, (1, 15))
    assert (free_room([lease], capacity)[0].tokens, displaced([lease], capacity)) == (85, [])
    lease.is_stopping = True
    assert not (lease.takes_room or lease.to_write().hands_back)
    lease.has_stopped = True
    assert lease.to_write().hands_back
    resumed = replace(lease, is_stopping=False, has_stopped=False)
    assert resumed.takes_room and resumed.is_suspect and resumed.generated_tokens == 1
    assert not copy(replace(lease, is_stopping=False)).is_stopping


async def test_a_write_that_does_not_say_it_was_cut_short_is_announced_by_its_log(tmp_path):
    with RedisServer(tmp_path) as server:
        async with Store(server.url) as store:
            broker = Broker(store)
            worker = broker.worker()
            server.client.zadd(pool_key(POOL, Kind.HOOKED), {"default": 10**14})
            for reason in ("length", "stop"):
                job_id = await broker.submit(announced_as="response")
                [claim] = await worker.claim()
                events = [encode_event(Finished(0, reason)).decode()]
                write = Write(job_id, claim.lease, 0, events, 0, 1, COMPLETED)
                await worker.consumer.exchange([write], [Room(0, 0)] * 3)
        notices = server.client.zrange(pool_key(POOL, Kind.OUTBOX, "default"), 0, -1)
    assert sorted(each.split()[1] for each in notices) == [
        "response.completed",
        "response.incomplete",
    ]


async def test_a_dispatcher_runs_duties_on_the_loop_that_made_them(tmp_path):
    ran = asyncio.Queue()

    async def discard(turn):
        ran.put_nowait((turn.subject, threading.current_thread()))

    with RedisServer(tmp_path) as server:
        async with Store(server.url) as store:
            await store.run("add_chore", LEDGER, "discard", "a", 0)
            duties = {Chore.DISCARD: Duty(discard, threads=1)}
            dispatcher = Dispatcher(Agenda(store), connect(server.url), duties)
            running = asyncio.create_task(dispatcher.run())
            assert await ran.get() == ("a", threading.current_thread())
            running.cancel()
            await dispatcher.stop()
        assert not server.client.keys("*agenda*")
