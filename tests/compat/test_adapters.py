"""Programs written against release 1's classes whose shape has since changed."""

import asyncio
import threading

from tokenmill_api.batches.agenda import Agenda, Chore
from tokenmill_api.dialects.chat.request import ChatRequest
from tokenmill_api.dialects.completions.request import CompletionRequest
from tokenmill_api.dialects.turns import TurnRequest
from tokenmill_worker.leases import Lease, displaced, free_room

from harness.redis_server import RedisServer
from tests.api.dialects.rig import CHAT, HELLO, JOB_ID, RESPONSES, Rig, family
from tokenmill.broker.footprint import Footprint
from tokenmill.broker.keys import LEDGER
from tokenmill.broker.store import Store
from tokenmill.events import Token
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
