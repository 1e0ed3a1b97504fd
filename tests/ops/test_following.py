"""The pools that `serve` keeps as the roster changes. No worker is started here."""

import socket
import time

import pytest

from harness.waiting import free_port
from tokenmill.broker.roster import StoredModel, put_model
from tokenmill.catalog import pool_for
from tokenmill_ops.supervisor import engine_gpus, following, plan
from tokenmill_ops.supervisor.settings import ServeSettings

ENGINE = {"engine": "vllm", "engine_command": "vllm serve {model} --port {port}"}


class Machine:
    def __init__(self, store, follower):
        self._store = store
        self.follower = follower

    async def put(self, name, source="folder", **fields):
        fields = {"id": f"{name} {source}", "pool": pool_for(name), "at": time.time()} | fields
        await put_model(self._store, StoredModel(name=name, source=source, **fields))

    async def follow(self):
        await self.follower.follow(self._store)

    async def change(self, name, source="folder", **fields):
        await self.put(name, source, **fields)
        await self.follow()

    def each(self, variable):
        return {
            pool.model: [service.variables.get(variable) for service in pool.services]
            for pool in self.follower.pools
        }

    @property
    def gpus(self):
        return self.each("CUDA_VISIBLE_DEVICES")

    @property
    def shares(self):
        return self.each("TOKENMILL_GPU_MEMORY_UTILIZATION")


@pytest.fixture
def start(store, monkeypatch):
    """`serve --model a` on eight cores, after an admin has added the models `earlier`."""

    async def start(gpus="", earlier="", **flags):
        monkeypatch.setattr(plan, "find_gpus", lambda: list(gpus))
        monkeypatch.setattr(engine_gpus, "find_gpu_indexes", lambda: list(gpus))
        monkeypatch.setattr(plan, "find_cores", lambda: list(range(8)))
        monkeypatch.setattr(following, "_LINGER_SECONDS", 0)
        settings = ServeSettings(**{"model": ["a"]} | flags)
        machine = Machine(store, plan.make_plan(settings, {}, 8000, None).follower)
        for name in earlier:
            await machine.put(name)
        await machine.follow()
        return machine

    return start


async def test_a_stored_model_takes_the_place_of_a_flag_and_of_its_earlier_self(start):
    machine = await start(model=["a", "b"], earlier="a")
    first, other = machine.follower.pools
    assert first.services[0].command[-1] == "--model=a=folder"
    await machine.change("a", id="anew")
    assert first.is_retired and machine.follower.pools[0] is other
    assert [pool.model for pool in machine.follower.pools] == ["b", "a"]
    await machine.change("b", source="", is_removed=True)
    assert [pool.model for pool in machine.follower.pools] == ["a"]


async def test_an_added_model_gets_threads_for_its_share_of_the_cores(start):
    machine = await start(workers="2")
    await machine.change("b")
    assert machine.each("TOKENMILL_THREADS") == {"a": [None, None], "b": ["2", "2"]}


async def test_a_gpu_that_is_in_use_is_not_given_away(start, caplog):
    machine = await start("x")
    await machine.change("b")
    await machine.follow()
    assert machine.shares == {"a": ["0.9"]}
    assert caplog.text.count("needs 90% of a GPU's memory, and the workers of a leave at") == 1
    await machine.change("a", source="", is_removed=True)
    assert machine.shares == {"b": ["0.9"]}


async def test_a_gpu_is_not_free_before_its_workers_have_stopped(start, caplog):
    machine = await start("x")
    [old] = machine.follower.pools
    old.resize()
    old.children[0].service.command[:] = ["/bin/sleep", "600"]
    old.children[0].tend()
    await machine.change("a")
    assert machine.follower.pools == [old] and "old workers of a hold GPUs" in caplog.text
    while old.children:
        old.children[0].tend()
        old.resize()
    await machine.follow()
    assert machine.gpus == {"a": ["x"]} and machine.follower.pools != [old]


async def test_a_restart_divides_the_gpus_among_all_models(start):
    machine = await start("x", earlier="b")
    assert machine.shares == {"a": ["0.45"], "b": ["0.45"]}
    await machine.change("b", is_removed=True)
    await machine.change("c")
    assert machine.shares == {"a": ["0.45"], "c": ["0.45"]}


@pytest.mark.parametrize(
    ("gpus", "flags", "placed"),
    [
        ("xy", {}, {"a": ["x"], "b": ["y"]}),
        ("xyz", {"workers": "2"}, {"a": ["x", "y"], "b": ["z", "z"]}),
        ("xyz", {"workers": "0:4"}, {"a": ["x", "y"], "b": ["z"]}),
        ("x", {"workers": "0:2", "gpu_memory_utilization": 0.5}, {"a": ["x"], "b": ["x"]}),
        ("x", {"workers": "0"}, {"a": [], "b": []}),
        ("0123", {**ENGINE, "workers": "0:4", "gpus_per_worker": 2}, {"a": ["0,1"], "b": ["2,3"]}),
        ("", ENGINE, {"a": [None], "b": [None]}),
    ],
)
async def test_an_added_model_gets_what_no_worker_holds(start, gpus, flags, placed):
    machine = await start(gpus, **flags)
    await machine.change("b")
    assert machine.gpus == placed
    assert [pool.policy.max_workers for pool in machine.follower.pools] == [
        len(row) for row in placed.values()
    ]


@pytest.mark.parametrize("earlier", ["", "b"], ids=["live", "at the start"])
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({**ENGINE, "workers": "2"}, "need 2 of the GPUs, and those of a leave 1"),
        ({"engine": "vllm", "engine_url": "http://127.0.0.1:1"}, "cannot serve a second model"),
        ({**ENGINE, "engine_command": "vllm serve a --port {port}"}, "has no {model}"),
    ],
)
async def test_an_engine_that_cannot_be_had_is_named(start, caplog, earlier, flags, said):
    machine = await start("012", earlier, **flags)
    await machine.change("b")
    assert list(machine.gpus) == ["a"] and said in caplog.text


async def test_an_added_model_gets_metrics_ports_that_are_free(start):
    first, *_ = [free_port() for _ in range(4)]
    machine = await start(metrics_port=first)
    with socket.create_server(("127.0.0.1", first + 1)):
        await machine.change("b")
        await machine.change("c")
    await machine.change("a")
    ports = {name: int(port) for name, [port] in machine.each("TOKENMILL_METRICS_PORT").items()}
    assert ports["a"] == first and first + 1 < ports["b"] < ports["c"]


async def test_or_none_if_there_are_no_more(start, caplog):
    machine = await start(metrics_port=65535)
    await machine.change("b")
    assert machine.each("TOKENMILL_METRICS_PORT") == {"a": ["65535"], "b": [""]}
    assert "b serve no metrics" in caplog.text
