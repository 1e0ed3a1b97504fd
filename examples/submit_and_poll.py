"""Submits a job and collects its result later. Nothing has to stay connected in between."""

import os
import sys

import httpx

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")
WAIT_SECONDS = 30


def submit(http: httpx.Client, question: str) -> str:
    """Returns the job's id, which is all that you need to keep."""
    body = {
        "model": http.get("/models").raise_for_status().json()["data"][0]["id"],
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_completion_tokens": 100,
    }
    reply = http.post("/jobs", json={"url": "/v1/chat/completions", "body": body})
    return str(reply.raise_for_status().json()["id"])


def collect(http: httpx.Client, job_id: str) -> str:
    while True:
        # With `wait`, the server answers as soon as the job ends, so the loop needs no sleep.
        job = http.get(f"/jobs/{job_id}", params={"wait": WAIT_SECONDS}).raise_for_status().json()
        if job["status"] == "completed":
            return str(job["result"]["choices"][0]["message"]["content"])
        if error := job["error"]:
            sys.exit(f"{job['status']}: {error['message']} ({error['code']})")


def main() -> None:
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx.Client(base_url=BASE_URL, headers=headers, timeout=WAIT_SECONDS + 10) as http:
        job_id = submit(http, "What is the capital of France?")
        print(f"Submitted {job_id}")
        print(collect(http, job_id))


if __name__ == "__main__":
    main()
