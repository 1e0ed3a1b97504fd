"""Tenants' keys, added and revoked while the fleet runs."""

import logging
import secrets
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenmill.broker.roster import StoredKey, delete_key, put_key
from tokenmill.errors import RequestError
from tokenmill_api.dialects.validation import Fields
from tokenmill_api.http.auth import ADMIN_PREFIX, digest_of, is_tenant_name
from tokenmill_api.http.context import follower_of, front_end, read_json
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.streaming import json_response

logger = logging.getLogger(__name__)

router = APIRouter(prefix=f"{ADMIN_PREFIX}/keys")

_KEY_BYTES = 32


class KeyRequest(Fields):
    tenant: str = Field(description="A new one, or one that is to have another key.")


@router.post("", openapi_extra=json_body(KeyRequest))
async def add_key(request: Request) -> Response:
    """Makes a key, and shows it this once. From the first on, every request needs a key."""
    tenant = KeyRequest.parse(await read_json(request)).tenant
    check_tenant(tenant)
    key = f"tm-{secrets.token_hex(_KEY_BYTES)}"
    stored = StoredKey(
        id=f"key_{secrets.token_hex(8)}",
        tenant=tenant,
        digest=digest_of(key.encode()).hex(),
        at=time.time(),
    )
    await put_key(front_end(request).store, stored)
    logger.info("an admin has added %s for %s", stored.id, tenant)
    await follower_of(request).read()
    return json_response(_describe(stored) | {"key": key}, headers={"cache-control": "no-store"})


@router.get("")
async def list_keys(request: Request) -> Response:
    """Those that were added here, oldest first. Keys of `--api-keys` are not among them."""
    follower = follower_of(request)
    await follower.read()
    keys = sorted(follower.roster.keys.values(), key=lambda key: key.at)
    return json_response({"object": "list", "data": list(map(_describe, keys))})


@router.delete("/{key_id}")
async def revoke_key(request: Request, key_id: str) -> Response:
    """New requests with the key are refused. Its jobs, and replies that have begun, go on."""
    follower = follower_of(request)
    await follower.read()
    if (stored := follower.roster.keys.get(key_id)) is None:
        # What was given may be a key itself, so it is not repeated.
        message = "There is no key with this id, which starts with 'key_' and is in the key list."
        raise RequestError(message, status=404, code="key_not_found")
    await delete_key(front_end(request).store, key_id)
    logger.info("an admin has revoked %s of %s", key_id, stored.tenant)
    await follower.read()
    return json_response(_describe(stored) | {"deleted": True})


def check_tenant(tenant: str) -> None:
    if not is_tenant_name(tenant):
        raise RequestError(
            "'tenant' takes up to 64 letters, digits and _.-, and starts with a letter or digit.",
            param="tenant",
        )


def _describe(key: StoredKey) -> dict[str, Any]:
    return {"id": key.id, "object": "key", "tenant": key.tenant, "created_at": int(key.at)}
