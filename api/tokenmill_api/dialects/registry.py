"""The endpoints that make a job, by URL."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from tokenmill.errors import RequestError
from tokenmill_api.dialects import chat, completions, messages, pooling, responses
from tokenmill_api.dialects.base import Dialect

_GENERATING = (chat.DIALECT, completions.DIALECT, responses.DIALECT, messages.DIALECT)

DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {each.url: each for each in (*_GENERATING, pooling.EMBEDDINGS, pooling.RERANK)}
)


def error_body(error: RequestError, path: str) -> dict[str, Any]:
    """In the shape of the dialect that `path` belongs to, or else in the server's own."""
    for url, dialect in DIALECTS.items():
        if f"{path}/".startswith(f"{url}/"):
            return dialect.error_body(error)
    return error.body()
