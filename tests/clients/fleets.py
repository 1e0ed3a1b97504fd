"""Runs in tokenmill's environment: starts two fleets, says where, and stops when stdin closes."""

import json
import sys
from pathlib import Path

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for
from tokenmill.catalog import open_model


def main(folder):
    card = open_model(MODEL, weights=True)
    for name in ("real", "scripted"):
        (folder / name).mkdir()
    with (
        Fleet(folder / "real", card, scripted=False) as real,
        Fleet(folder / "scripted", card) as scripted,
    ):
        for fleet in (real, scripted):
            fleet.start_api()
            fleet.start_worker(wait=False)
        for fleet in (real, scripted):
            wait_for(fleet.workers[0].is_ready, "the worker", seconds=400)
        places = {"real": real.api.url, "scripted": scripted.api.url, "model": str(card.folder)}
        print(json.dumps(places), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
