"""Publishes what FastAPI cannot see: the bodies that routes read themselves, and the key."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from tokenmill_api.http.auth import OPEN_PATHS

_REFERENCE = "#/components/schemas/{model}"
_BEARER = {"type": "http", "scheme": "bearer", "description": "An API key, if the server has keys."}
# Swagger UI would make up a value for every field, and the server would refuse that request.
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
_EXAMPLES = {
    "/v1/chat/completions": _CHAT,
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 64},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 64},
    "/v1/messages": _CHAT,
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "What grinds grain?", "documents": ["A cat.", "A mill."]},
    "/v1/jobs": {"url": "/v1/chat/completions", "body": _CHAT},
}


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = model.model_json_schema(ref_template=_REFERENCE)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def finish_document(app: FastAPI) -> None:
    """Says which routes take a key, adds examples, moves nested models to where `json_body` refers
    to them, and drops the 422s, which are never sent.
    """
    document = app.openapi()  # cached by the app, so these changes last
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    document["components"]["securitySchemes"] = {"bearer": _BEARER}
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path not in OPEN_PATHS:
                operation["security"] = [{"bearer": []}]
            operation["responses"].pop("422", None)
            for content in operation.get("requestBody", {}).get("content", {}).values():
                schemas.update(content["schema"].pop("$defs", {}))
                if path in _EXAMPLES:
                    content["example"] = _EXAMPLES[path]
