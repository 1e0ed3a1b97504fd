"""The `Idempotency-Key` header, as every submission reads it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tokenmill.broker.idempotency import KeyConflict
from tokenmill.broker.keys import idempotency_key
from tokenmill.errors import RequestError

MAX_IDEMPOTENCY_KEY_LENGTH = 255


def stored_key(tenant: str, header: str) -> str:
    """The Redis key that stands for a tenant's header."""
    if not header or len(header) > MAX_IDEMPOTENCY_KEY_LENGTH:
        raise RequestError(
            f"Idempotency-Key must have 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters.",
            param="Idempotency-Key",
        )
    return idempotency_key(tenant, header)


def digest_of(url: str, body: object) -> str:
    return hashlib.sha256(msgspec.json.encode([url, body], order="sorted")).hexdigest()


@contextmanager
def refusing_reuse() -> Iterator[None]:
    try:
        yield
    except KeyConflict:
        raise RequestError(
            "This Idempotency-Key was already used for a different request.",
            param="Idempotency-Key",
            status=409,
            code="idempotency_key_reused",
        ) from None
