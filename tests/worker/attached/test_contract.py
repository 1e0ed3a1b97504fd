"""The checks at start, as `tokenmill doctor --engine` prints them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.stand_ins.options import Flaw
from harness.waiting import free_port, wait_for
from tests.worker.attached.rig import Server, attached_to
from tokenmill.settings import EngineSettings
from tokenmill_worker.attached import contract
from tokenmill_worker.attached.connection import Connection, examine_engine


@pytest.fixture(autouse=True)
def open_no_second_card(monkeypatch, card):
    monkeypatch.setattr("tokenmill_worker.attached.connection.open_model", lambda _: card)


def failures(**settings):
    findings = examine_engine(EngineSettings(**settings))
    return {each.subject: each.detail for each in findings if each.verdict == "FAILED"}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize(
    ("flaw", "subject"),
    [(Flaw.OTHER_TOKENIZER, "tokenizer"), (Flaw.DROPS_SPLIT_IDS, "split characters")],
)
def test_an_engine_that_breaks_the_contract_fails(card, engine, flaw, subject):
    with Server(card, engine, flaws={flaw}) as server:
        assert list(failures(**server.settings)) == [subject]


def test_an_engine_that_runs_on_after_a_hang_up_fails(card, monkeypatch):
    monkeypatch.setattr(contract, "_ABORT_SECONDS", 0.3)
    with Server(card, token_seconds=0.01) as server:
        assert not failures(**server.settings)
        server.stand_in.flaws.add(Flaw.NO_ABORT)
        assert "hung up" in failures(**server.settings)["abort"]


@pytest.mark.parametrize(
    ("engine", "flaw", "uses"),
    [
        ("vllm", Flaw.NO_LOGPROBS, {"logprobs"}),
        ("vllm", Flaw.PROCESSED_LOGPROBS, {"logprobs:reshaped"}),
        ("vllm", Flaw.NO_BIAS, {"logit_bias", "presence_penalty", "frequency_penalty", "min_p"}),
        ("sglang", Flaw.IGNORES_SEED, {"seed"}),
    ],
)
def test_what_an_engine_is_found_to_lack_is_refused(card, engine, flaw, uses):
    with Server(card, engine) as server:
        with attached_to(server) as sound:
            server.stand_in.flaws.add(flaw)
        with attached_to(server) as flawed:
            refusals = flawed.capacity.refusals
    assert refusals.keys() - sound.capacity.refusals.keys() == uses
    assert all(engine in refusals[use] and use.split(":")[0] in refusals[use] for use in uses)


@pytest.mark.parametrize("is_seen_away", [True, False])
def test_an_engine_that_dies_in_its_checks_is_waited_for(card, is_seen_away):
    with (
        Server(card, flaws={Flaw.STALLS}) as server,
        ThreadPoolExecutor() as thread,
        closing(Connection(EngineSettings(**server.settings), card, None, 60)) as connection,
    ):
        found = thread.submit(connection.examine, 60)
        wait_for(lambda: server.stand_in.bodies, "the checks")
        is_back = threading.Event()
        if not is_seen_away:
            connection._loop.call_soon_threadsafe(is_back.wait, 30)
        server.kill()
        time.sleep(0.3)
        server.start(flaws=())
        is_back.set()
        assert {finding.verdict for finding in found.result().findings} <= {"ok", "warning"}


def test_keys(card):
    with Server(card, api_key="sesame") as server:
        assert "needs a key in TOKENMILL_ENGINE_API_KEY" in failures(**server.settings)["engine"]
        cause = failures(**server.settings, engine_api_key="barley")["engine"]
        assert "refuses the key" in cause and "barley" not in cause
        assert not failures(**server.settings, engine_api_key="sesame\n")


def test_another_kind_of_engine_and_none_at_all(card):
    with Server(card) as server:
        cause = failures(**server.settings | {"engine": "sglang"})["engine"]
    assert "does not answer as sglang" in cause
    cause = failures(engine="vllm", engine_url=f"http://127.0.0.1:{free_port()}")["engine"]
    assert "is not ready: Cannot connect" in cause


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-engine {port}", "no-such-engine cannot be run: No such file"),
        ("sh -c 'echo Error: no GPU; echo bye; exit 3' {port}", "status 3: Error: no GPU"),
        ("sh -c 'echo {model} {revision} {other}' {port}", "status 0: a/b v2 {other}"),
    ],
)
def test_a_command_that_fails_says_why(command, cause):
    assert cause in failures(engine="vllm", engine_command=command, model="m=a/b@v2")["engine"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": "vllm"}, "needs one of"),
        ({"engine": "vllm", "engine_url": "http://a", "engine_command": "a {port}"}, "one of"),
        ({"engine_url": "http://a"}, "need --engine"),
        ({"engine": "vllm", "engine_url": "localhost:8000"}, "http://"),
        ({"engine": "vllm", "engine_url": "http://me:secret@a"}, "no user"),
        ({"engine": "vllm", "engine_command": "vllm serve"}, "{port}"),
        ({"engine": "vllm", "engine_command": "vllm 'serve {port}"}, "quotation"),
    ],
)
def test_settings_that_cannot_work(settings, cause):
    with pytest.raises(ValueError, match=cause):
        EngineSettings(**settings)
