"""Requests that the tests on real engines share, and what makes a reply to them right."""

import json

import jsonschema

from harness import MODEL

# How far a logprob in 16 bits may be from transformers'. A wrong context moves it by about 2.
ROUNDING = 0.15

WORD = {"type": "string", "maxLength": 12}
SCHEMA = {
    "type": "object",
    "properties": {
        "river": WORD,
        "kind": {"enum": ["water 水车", "wind 🌬"]},
        "stones": {"type": "array", "items": WORD, "minItems": 4, "maxItems": 4},
        "year": {"type": "integer", "minimum": 1000, "maximum": 1999},
    },
    "required": ["river", "kind", "stones", "year"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "mill", "schema": SCHEMA, "strict": True}}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": True}}]


def chat(text="Describe an old mill.", **fields):
    messages = [{"role": "user", "content": text}]
    defaults = {"model": MODEL, "messages": messages, "temperature": 0, "return_token_ids": True}
    return defaults | fields


def post(fleet, route, body):
    reply = fleet.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def complete(fleet, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields
    return post(fleet, "completions", body)["choices"][0]


def assert_fits_schema(text):
    jsonschema.validate(json.loads(text), SCHEMA)


def assert_is_likeliest(rows, token_ids, places=1):
    for row, token_id in zip(rows, token_ids, strict=True):
        assert row[token_id] >= row.topk(places).values[-1] - ROUNDING


def assert_logprobs_match(rows, token_ids, logprobs):
    for row, token_id, logprob in zip(rows, token_ids, logprobs, strict=True):
        assert abs(row[token_id] - logprob) < ROUNDING * max(1, -logprob / 5)
