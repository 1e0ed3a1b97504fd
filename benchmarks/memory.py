"""A worker's memory beyond its KV cache and its libraries, and whether it grows."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.product import serving
from benchmarks.turns import print_table
from harness import MODEL
from tokenmill.catalog import open_model

_CACHE_TOKENS = 2048
_MIB = 2**20
# The libraries, and Numba's compiler, which it loads at the first use of any kernel.
_LIBRARIES = """
import numba, psutil, tokenmill_ops.cli, tokenmill_worker.main, tokenmill_worker.engine.build
numba.njit(lambda: 0)()
print(psutil.Process().memory_info().rss)
"""
_KINDS = ({}, {"logprobs": 5}, {"presence_penalty": 0.5, "top_p": 0.9}, {"stop": ["."]})


def memory() -> None:
    """Resident memory over 10,000 short requests, after the KV cache has been filled once."""
    card = open_model(MODEL, weights=True)
    config = card.config
    weights = sum(path.stat().st_size for path in card.folder.glob("*.safetensors"))
    kv_width = (
        config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    )
    cache = _CACHE_TOKENS * config["num_hidden_layers"] * 2 * kv_width * 4
    libraries = int(subprocess.check_output([sys.executable, "-c", _LIBRARIES]))
    sizes = {"weights": weights, "KV cache": cache, "libraries": libraries}
    print(", ".join(f"{name}: {size / _MIB:.0f} MiB" for name, size in sizes.items()) + "\n")

    rows, done = [], 0
    with serving(f"--kv-cache-tokens={_CACHE_TOKENS}") as http, ThreadPoolExecutor(32) as clients:
        worker = psutil.Process(http.get("/v1/fleet").json()["workers"][0]["pid"])
        filling = {"prompt": [1000] * (_CACHE_TOKENS - 1), "max_tokens": 1}
        http.post("/v1/completions", json=filling).raise_for_status()
        for count in (1000, 5000, 10_000):
            list(clients.map(lambda number: _request(http, number), range(done, count)))
            resident, done = worker.memory_info().rss, count
            rest = resident - cache - libraries
            rows.append((count, resident / _MIB, rest / _MIB, rest / weights))
    print_table(("Requests", "Resident MiB", "Less cache and libraries", "Times the weights"), rows)


def _request(http: httpx.Client, number: int) -> None:
    body = {"prompt": [random.randrange(1000, 30_000)], "max_tokens": 2, "top_k": 40}
    http.post("/v1/completions", json=body | _KINDS[number % len(_KINDS)]).raise_for_status()
