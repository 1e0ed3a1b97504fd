"""Sentences a second through HTTP and Redis, beside sentence-transformers on the same cores."""

import asyncio
import random
import time
from functools import partial

import aiohttp
import uvloop

from benchmarks.product import serving
from benchmarks.turns import Figures, in_turns, print_table
from harness import EMBEDDER

_SENTENCES, _CLIENTS = 2048, 32
_WORDS = (
    "the old mill by a river ground wheat and rye for seven villages until flood of winter took "
    "its wheel so that every farmer had to carry heavy sacks over hills into town"
)


def embeddings() -> None:
    """all-MiniLM-L6-v2 on 2,048 sentences of 5 to 30 words, each word one token."""
    from sentence_transformers import SentenceTransformer  # slow to import

    draw, words = random.Random(0), _WORDS.split()
    sentences = [" ".join(draw.choices(words, k=draw.randint(5, 30))) for _ in range(_SENTENCES)]
    library = SentenceTransformer(EMBEDDER, device="cpu")

    def encode() -> Figures:
        began = time.perf_counter()
        library.encode(sentences)
        return {"rate": len(sentences) / (time.perf_counter() - began)}

    with serving(model=EMBEDDER) as http:
        url = str(http.base_url)
        send = partial(_measure, url, sentences)
        contenders = {
            "sentence-transformers' `encode`": encode,
            f"{_CLIENTS} clients, one sentence a request": partial(send, _CLIENTS, 1),
            "1 client, one sentence a request": partial(_measure, url, sentences[:256], 1, 1),
            "2 clients, 256 sentences a request": partial(send, 2, 256),
        }
        rates = {name: figures["rate"] for name, figures in in_turns(contenders, 5).items()}
    theirs = next(iter(rates.values()))
    print_table(
        ("", "Sentences a second", "Ratio"),
        ((name, rate, rate / theirs) for name, rate in rates.items()),
    )


def _measure(url: str, sentences: list[str], num_clients: int, per_request: int) -> Figures:
    starts = range(0, len(sentences), per_request)
    inputs = (sentences[start : start + per_request] for start in starts)

    async def client(session: aiohttp.ClientSession) -> None:
        for texts in inputs:
            body = {"input": texts, "encoding_format": "base64"}  # as OpenAI's SDK asks
            async with session.post("/v1/embeddings", json=body) as response:
                if len((await response.json())["data"]) != len(texts):
                    raise RuntimeError("the server did not embed every sentence")

    async def run() -> float:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            began = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(num_clients)))
            return time.perf_counter() - began

    return {"rate": len(sentences) / uvloop.run(run())}
