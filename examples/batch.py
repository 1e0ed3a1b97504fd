"""Runs many requests as one batch: uploads them as a file, waits, and reads the results."""

import json
import os
import sys
import time
from typing import Any, Final

from openai import OpenAI

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")
ENDPOINT: Final = "/v1/chat/completions"
COUNTRIES = ["France", "Japan", "Egypt"]


def make_row(model: str, country: str) -> dict[str, Any]:
    """`custom_id` is yours to choose, and comes back with the row's result."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": f"What is the capital of {country}?"}],
        "temperature": 0,
        "max_completion_tokens": 30,
    }
    return {"custom_id": country, "method": "POST", "url": ENDPOINT, "body": body}


def read_rows(client: OpenAI, file_id: str | None) -> list[dict[str, Any]]:
    """A file that would be empty is not created, and has no id."""
    lines = client.files.content(file_id).content.splitlines() if file_id else []
    return [json.loads(line) for line in lines]


def main() -> None:
    client = OpenAI(base_url=BASE_URL, api_key=API_KEY)
    model = client.models.list().data[0].id
    rows = "".join(json.dumps(make_row(model, country)) + "\n" for country in COUNTRIES)
    file = client.files.create(file=("capitals.jsonl", rows.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window="24h")

    while batch.status not in ("completed", "failed", "cancelled", "expired"):
        time.sleep(1)
        batch = client.batches.retrieve(batch.id)
    if batch.status == "failed":
        sys.exit(f"The batch failed: {batch.errors}")

    for row in read_rows(client, batch.output_file_id):
        print(f"{row['custom_id']}: {row['response']['body']['choices'][0]['message']['content']}")
    for row in read_rows(client, batch.error_file_id):
        print(f"{row['custom_id']} failed: {row['error']['message']}", file=sys.stderr)


if __name__ == "__main__":
    main()
