"""A fleet for `tokenmill batch`, and its files as other programs read and save them."""

import csv
import json
from contextlib import contextmanager
from pathlib import Path

from harness.fleet import Fleet
from tests.api.batches.rig import start_chores
from tokenmill_ops.batch.client import Client
from tokenmill_ops.batch.run import run_batch


@contextmanager
def batch_fleet(folder, card):
    with Fleet(folder, card) as fleet:
        fleet.start_worker(wait=False)
        start_chores(fleet, wait=False)
        fleet.start_api(api_keys=["acme:key", "other:other-key"])
        yield fleet


def run(url, folder, content, *, key="key", output="out.jsonl", **options):
    (folder / "in.jsonl").write_bytes(content)
    with Client(url, key) as client:
        return run_batch(client, folder / "in.jsonl", folder / output, None, "24h", **options)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def save_table(path, rows, **dialect):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def read_table(path, **dialect):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **dialect))


class Sent:
    """Notes the id of each row that is uploaded."""

    def __init__(self, monkeypatch):
        self._ids, upload = [], Client.upload

        def note(client, name, file, key):
            self._ids += [json.loads(line)["custom_id"] for line in file]
            file.seek(0)
            return upload(client, name, file, key)

        monkeypatch.setattr(Client, "upload", note)

    def take(self):
        ids, self._ids = self._ids, []
        return ids
