"""A store, front ends and workers, as real processes that a test can start, kill and freeze."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from harness import MODEL
from harness.processes import BROKEN, Process, run_api, run_worker
from harness.redis_server import RedisServer
from harness.waiting import PATIENCE_SECONDS, free_port, wait_for, wait_for_equal
from harness.weights import fine_tune
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.catalog import ModelCard, pool_for
from tokenmill.settings import ApiSettings, WorkerSettings
from tokenmill_worker.model.checkpoint import weights_digest


class Api(Process):
    def __init__(self, log_path: Path, settings: ApiSettings) -> None:
        super().__init__(log_path, run_api, settings)
        self.port = settings.port
        self.url = f"http://127.0.0.1:{settings.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)

    def client(self, **options: Any) -> openai.OpenAI:
        """The official SDK. It does not retry unless asked to."""
        defaults: dict[str, Any] = {
            "api_key": "none",
            "max_retries": 0,
            "timeout": PATIENCE_SECONDS,
        }
        return openai.OpenAI(base_url=f"{self.url}/v1", **defaults | options)

    def answers(self) -> bool:
        assert self.is_alive, self.log
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


class Worker(Process):
    def __init__(self, log_path: Path, settings: WorkerSettings, *model: Any) -> None:
        """`model` is the rest of the arguments of `run_worker`."""
        super().__init__(log_path, run_worker, settings, *model)
        self._metrics_url = f"http://127.0.0.1:{settings.metrics_port}/metrics"

    def is_ready(self) -> bool:
        is_alive, log = self.is_alive, self.log
        assert is_alive or "is ready" in log, log
        return "is ready" in log

    def metric(self, name: str) -> float:
        text = httpx.get(self._metrics_url, trust_env=False).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        [value] = [sample.value for sample in samples if sample.name == name]
        return value


class Fleet:
    """Starts with a store alone, unless given the URL of one. `api` is the newest front end."""

    def __init__(
        self,
        folder: Path,
        card: ModelCard,
        *,
        scripted: bool = True,
        redis_url: str | None = None,
        **store_options: Any,
    ) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.card = card
        self.model = f"{MODEL}={card.folder}"
        self.pool = pool_for(self.model)
        self._store = None if redis_url else RedisServer(folder / "store", **store_options)
        self.redis_url = redis_url or self.store.url
        self.apis: list[Api] = []
        self.workers: list[Worker] = []
        self.others: list[Process] = []
        self._scripted = scripted
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in (*self.workers, *self.others, *self.apis):
            process.kill()
            if "Traceback" in process.log and BROKEN not in process.log:
                print(process.log)
        for api in self.apis:
            api.http.close()
        if self._store:
            self._store.kill()

    @property
    def store(self) -> RedisServer:
        assert self._store, "this fleet was given the URL of a store, and has none of its own"
        return self._store

    @property
    def api(self) -> Api:
        return self.apis[-1]

    @property
    def http(self) -> httpx.Client:
        return self.api.http

    def client(self, **options: Any) -> openai.OpenAI:
        return self.api.client(**options)

    def log_path(self, role: str) -> Path:
        return self.folder / f"{role}-{next(self._numbers)}.log"

    def start_api(self, *, wait: bool = True, **settings: Any) -> Api:
        defaults: dict[str, Any] = {
            "model": [self.model],
            "redis_url": self.redis_url,
            "port": free_port(),
            "data_dir": self.folder / "data",
        }
        self.apis.append(api := Api(self.log_path("api"), ApiSettings(**defaults | settings)))
        if wait:
            wait_for(api.answers, "the front end")
        return api

    def start_worker(
        self,
        *,
        wait: bool = True,
        step_seconds: float = 0.0,
        weights: int = 0,
        is_broken: bool = False,
        **settings: Any,
    ) -> Worker:
        """`step_seconds` slows a scripted model down, so that a test can act in mid-generation.

        `weights` other than 0 are a fine-tune. A worker that `is_broken` fails every forward pass.
        """
        defaults: dict[str, Any] = {
            "model": f"{MODEL}={self._folder_of(weights)}" if weights else self.model,
            "redis_url": self.redis_url,
            "device": "cpu",
            "threads": 1 if self._scripted else None,
            "metrics_port": free_port(),
        }
        worker = Worker(
            self.log_path("worker"),
            WorkerSettings(**defaults | settings),
            step_seconds if self._scripted else None,
            weights,
            is_broken,
        )
        self.workers.append(worker)
        if wait:
            wait_for(worker.is_ready, "the worker", seconds=240)  # the first compiles the kernels
        return worker

    def join_worker(self, **settings: Any) -> Worker:
        """Starts a worker, and waits until the front end lists it."""
        worker = self.start_worker(**settings)
        wait_for(lambda: worker.pid in self.live_workers(), "the worker's report")
        return worker

    def name_of(self, weights: int) -> str:
        """The `system_fingerprint` of the replies that these weights give."""
        return f"fp_{weights_digest(self._folder_of(weights))}"

    def _folder_of(self, weights: int) -> Path:
        folder = self.folder / f"weights-{weights}" if weights else self.card.folder
        return folder if folder.exists() else fine_tune(self.card, folder, weights)

    def live_workers(self) -> dict[int, Any]:
        """The reports in /v1/fleet, by process id."""
        return {each["pid"]: each for each in self.http.get("/v1/fleet").json()["workers"]}

    def wait_for_unserved(self) -> None:
        wait_for(lambda: self.http.get("/v1/fleet").json()["unserved"], "jobs that nobody can run")

    def submit(self, body: dict[str, Any], url: str = "/v1/completions", **fields: Any) -> str:
        """The id of a new job."""
        reply = self.http.post("/v1/jobs", json={"url": url, "body": body, **fields})
        assert reply.status_code == 202, reply.text
        return str(reply.json()["id"])

    def job(self, job_id: str, wait: float = 0) -> Any:
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).raise_for_status().json()

    def finish(self, job_id: str) -> Any:
        """The job, once it has ended."""
        return self.job(job_id, wait=PATIENCE_SECONDS - 5)

    def wait_for_status(self, job_id: str, status: str) -> None:
        wait_for_equal(lambda: self.job(job_id)["status"], status, f"the status of {job_id}")

    def wait_for_tokens(self, job_id: str, count: int = 1) -> None:
        wait_for(lambda: self.job(job_id)["progress"]["generated_tokens"] >= count, "tokens")

    def unfinished(self) -> int:
        """How many jobs the queues hold."""
        lanes = ("interactive", "background", "batch")
        return sum(self.store.client.xlen(pool_key(self.pool, Kind.QUEUE, lane)) for lane in lanes)


def read_events(response: httpx.Response) -> Iterator[tuple[int | None, Any]]:
    """The (id, data) of each event of an SSE response. `[DONE]` stays text."""
    event_id = None
    for line in response.iter_lines():
        if line.startswith("id: "):
            event_id = int(line[4:])
        elif line.startswith("data: "):
            yield event_id, line[6:] if line == "data: [DONE]" else json.loads(line[6:])
