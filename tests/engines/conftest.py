"""`make test-engines`. Every test here runs on llama.cpp and on vLLM."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from harness.engines import PROGRAMS, EngineServer, engine_command
from harness.fleet import Fleet


def pytest_addoption(parser):
    parser.addoption("--points", type=int, default=20, help="at which to kill each kind of reply")


@pytest.fixture
def points(request):
    return request.config.option.points


@pytest.fixture(scope="session", params=PROGRAMS)
def engine(request, card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    command = engine_command(request.param, card, folder)
    with EngineServer(command, folder / "engine.log") as server:
        settings = {"engine": request.param, "engine_url": server.url, "max_batch": 8}
        yield SimpleNamespace(name=request.param, server=server, command=command, settings=settings)


@pytest.fixture(scope="module")
def attached(engine, card, tmp_path_factory):
    """A running fleet, for the tests that break nothing."""
    with Fleet(tmp_path_factory.mktemp("attached"), card) as fleet:
        fleet.start_api()
        fleet.join_worker(**engine.settings)
        yield fleet


@pytest.fixture(scope="session")
def logprobs_after(card):
    """For each token of a reply, the model's logprobs at its place, by transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(card.folder, dtype=torch.float32)

    @torch.no_grad()
    def compute(prompt, reply):
        ids = torch.tensor([prompt + reply[:-1]])
        return model(ids, logits_to_keep=len(reply)).logits[0].log_softmax(1)

    return compute
