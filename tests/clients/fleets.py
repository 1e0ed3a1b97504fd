"""Runs in tokenmill's environment: starts the fleets, says where, and stops when stdin closes."""

import json
import sys
from pathlib import Path

from harness import EMBEDDER, MODEL, RERANKER
from harness.fleet import Fleet
from harness.waiting import wait_for
from harness.weights import copy_model
from tokenmill.catalog import open_model

# Codex has more kinds of tool for a model whose name it knows.
CODERS = ("coder", "gpt-5.5")


def main(folder):
    card = open_model(MODEL, weights=True)
    for name in ("real", "scripted", "agents"):
        (folder / name).mkdir()
    long = copy_model(card, folder / "long", max_position_embeddings=65536)
    coders = [f"{name}={long}" for name in CODERS]
    with (
        Fleet(folder / "real", card, scripted=False) as real,
        Fleet(folder / "scripted", card) as scripted,
        Fleet(folder / "agents", card) as agents,
        Fleet(folder / "retrieval", card, scripted=False) as retrieval,
    ):
        for fleet in (real, scripted):
            fleet.start_api()
            fleet.start_worker(wait=False)
        agents.start_api(model=coders, api_keys=["agents:none"])
        for model in coders:
            agents.start_worker(model=model, wait=False)
        retrieval.start_api(model=[EMBEDDER, RERANKER])
        for model in (EMBEDDER, RERANKER):
            retrieval.start_worker(model=model)
        for worker in (*real.workers, *scripted.workers, *agents.workers):
            wait_for(worker.is_ready, "the worker", seconds=400)
        places = {"real": real.api.url, "scripted": scripted.api.url, "agents": agents.api.url}
        print(
            json.dumps(places | {"retrieval": retrieval.api.url, "model": str(card.folder)}),
            flush=True,
        )
        sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
