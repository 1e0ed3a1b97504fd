"""The requests of a chaos run, and clients that follow the manual when a connection breaks."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass

import httpx

from harness.fleet import read_events

_GIVE_UP_SECONDS = 600
# These differ between two runs of one request by design.
_VOLATILE = {"id", "item_id", "call_id", "created", "created_at", "completed_at"}
_VOLATILE |= {"cached_tokens", "cache_write_tokens"}

_PROMPTS = [
    "Repeat this: the mill by the river grinds the grain, and the mill by the river never stops.",
    "Write the word for snow in Chinese three times, with emoji.",
    "Is an apple a fruit? Name a colour too.",
    "Tell a story about a garden.",
]
_SCHEMA = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}, "colour": {"enum": ["red", "雪 white", "green"]}},
    "required": ["ripe", "colour"],
    "additionalProperties": False,
}
_TOOL = {"name": "pick", "parameters": _SCHEMA}


@dataclass(frozen=True)
class ChaosRequest:
    number: int
    url: str
    body: dict
    manner: str
    """stream, block or poll."""

    def fetch(self, apis):
        """The reply. `apis` is read anew at each try."""
        seen = {"job_id": None, "events": []}
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        for attempt in itertools.count(self.number):
            try:
                return getattr(self, f"_{self.manner}")(apis[attempt % len(apis)].http, seen)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != 503:
                    raise
            except httpx.TransportError:
                pass
            assert time.monotonic() < deadline, f"request {self.number} never ended"
            time.sleep(0.1)
        return None

    @property
    def _key(self):
        return {"idempotency-key": f"request-{self.number}"}

    def _block(self, http, seen):
        return http.post(self.url, json=self.body, headers=self._key).raise_for_status().json()

    def _poll(self, http, seen):
        job = {"url": self.url, "body": self.body}
        job = http.post("/v1/jobs", json=job, headers=self._key).raise_for_status().json()
        while job["status"] in ("queued", "in_progress"):
            job = http.get(f"/v1/jobs/{job['id']}?wait=2").raise_for_status().json()
        assert job["status"] == "completed", job
        return job["result"]

    def _stream(self, http, seen):
        events = seen["events"]
        if events:
            resume = {"last-event-id": str(len(events) - 1)}
            opened = http.stream("GET", f"/v1/jobs/{seen['job_id']}/events", headers=resume)
        else:
            body = self.body | {"stream": True}
            if self.url != "/v1/responses":
                body["stream_options"] = {"include_usage": True}
            opened = http.stream("POST", self.url, json=body, headers=self._key)
        with opened as response:
            seen["job_id"] = response.raise_for_status().headers["x-job-id"]
            for _, data in read_events(response):
                events.append(data)
        assert events[-1] == "[DONE]" or events[-1]["type"] != "response.failed", events[-1]
        assert "error" not in events[-2], events[-2]
        return sorted(events, key=_choice_of)


def make_requests(rng, count, *, longest):
    manners = itertools.cycle(["stream", "poll", "stream", "block", "stream"])
    kinds = itertools.cycle([_choices, _schema, _tool_call, _plugin, _scoring, _repeating])
    requests = []
    for number in range(count):
        url, body = next(kinds)(rng.choice(_PROMPTS), rng.randint(longest // 2, longest))
        requests.append(ChaosRequest(number, url, body | {"seed": number}, next(manners)))
    return requests


def weights_named_in(reply):
    if isinstance(reply, list):
        return set().union(*map(weights_named_in, reply))
    if not isinstance(reply, dict):
        return set()
    return {reply.get("system_fingerprint"), *weights_named_in(reply.get("response"))} - {None}


def usage_in(reply):
    """What a reply says that it used, by the names of /v1/usage."""
    parts = reply if isinstance(reply, list) else [reply]
    found = (part.get("response", part).get("usage") for part in parts if isinstance(part, dict))
    [usage] = filter(None, found)
    prompt, output = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return Counter(
        requests=1,
        prompt_tokens=usage[f"{prompt}_tokens"],
        cached_tokens=usage[f"{prompt}_tokens_details"]["cached_tokens"],
        output_tokens=usage[f"{output}_tokens"],
    )


def _chat(prompt, length, **fields):
    messages = [{"role": "user", "content": prompt}]
    return "/v1/chat/completions", {"messages": messages, "max_tokens": length, **fields}


def _choices(prompt, length):
    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    stop = [" the garden", "雪雪"]
    return _chat(prompt, length, n=3, stop=stop, logprobs=True, top_logprobs=2, **penalties)


def _schema(prompt, length):
    schema = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": _SCHEMA}}
    return _chat(prompt, length, n=2, response_format=schema)


def _tool_call(prompt, length):
    tools = {"tools": [{"type": "function", **_TOOL}], "tool_choice": "required"}
    return "/v1/responses", {"input": prompt, "max_output_tokens": 2 * length, **tools}


def _plugin(prompt, length):
    arguments = {"dry": {"multiplier": 2.0, "allowed_length": 1}}
    return _chat(prompt, length, top_k=5, ignore_eos=True, logits_processor_args=arguments)


def _scoring(prompt, length):
    body = {"prompt": [prompt, prompt[:9]], "max_tokens": length, "echo": True, "logprobs": 1}
    return "/v1/completions", body


def _repeating(prompt, length):
    """Few tokens to choose from, so that drafts are made and accepted."""
    return _chat(
        prompt, length, top_k=2, min_tokens=length, logit_bias={"11977": 20}, logprobs=True
    )


def _choice_of(event):
    """Choices may interleave differently, so a stream is compared choice by choice."""
    choices = event.get("choices") if isinstance(event, dict) else None
    return choices[0]["index"] if choices else -1


def steady(value):
    """A reply, less what is volatile."""
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in _VOLATILE}
    return [steady(each) for each in value] if isinstance(value, list) else value
