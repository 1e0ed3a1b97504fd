"""API keys. Every path needs one unless it is listed here, so a new route starts out closed."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.broker.roster import Roster
from tokenmill.errors import RequestError, StartupError
from tokenmill.jobs import DEFAULT_TENANT
from tokenmill_api.http.errors import error_response

OPEN_PATHS = frozenset(
    {"/", "/health", "/ready", "/version", "/metrics", "/docs", "/redoc", "/openapi.json"}
)
"""None of these gives or takes anything of a tenant's."""

ADMIN_PREFIX = "/v1/admin"

_TENANT, _KEY = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", r"[!-~]+"
_ENTRY = re.compile(f"({_TENANT}):({_KEY})")


class Caller(NamedTuple):
    tenant: str
    is_admin: bool = False


class Keys:
    """Keys are looked up by their hashes, so the time that this takes tells nothing of them."""

    def __init__(
        self,
        entries: Sequence[str],
        admin_keys: Sequence[str] = (),
        *,
        is_closed: bool = False,
        awaits_roster: bool = False,
    ) -> None:
        """Each entry is `tenant:key`. A tenant may have several keys, which is how one rotates.

        A server that `is_closed` asks for a key even if no tenant has one yet.
        """
        self._given: dict[bytes, Caller] = {}
        for number, entry in enumerate(entries, 1):
            match = _ENTRY.fullmatch(entry)
            if match is None:
                raise StartupError(
                    f"entry {number} of TOKENMILL_API_KEYS is not tenant:key, with letters, "
                    "digits and _.- in the tenant and visible ASCII in the key"
                )
            if not self._give(match[2], Caller(match[1])):
                raise StartupError(f"entry {number} of TOKENMILL_API_KEYS has another tenant's key")
        self.tenants = frozenset([each.tenant for each in self._given.values()] or [DEFAULT_TENANT])
        for number, key in enumerate(admin_keys, 1):
            if not re.fullmatch(_KEY, key):
                raise StartupError(f"admin key {number} is not visible ASCII without spaces")
            if not self._give(key, Caller(DEFAULT_TENANT, is_admin=True)):
                raise StartupError(f"admin key {number} is also a tenant's key")
        self.awaits_roster = awaits_roster
        """Until it is read, nobody knows whether the server is open, or which keys there are."""
        self._is_closed = is_closed or bool(entries)
        self._callers, self._roster = self._given, Roster()

    @property
    def are_required(self) -> bool:
        return self._is_closed

    def follow(self, roster: Roster) -> None:
        """Nothing opens a server again, not even a store that has lost the roster."""
        self.awaits_roster = False
        if roster is not self._roster:
            stored = {bytes.fromhex(key.digest): Caller(key.tenant) for key in roster.keys.values()}
            self._callers, self._roster = stored | self._given, roster
            self._is_closed |= bool(roster.tenants)

    def tenant_for(self, authorization: bytes) -> str | None:
        return self.tenant_in({b"authorization": authorization})

    def tenant_in(self, headers: Mapping[bytes, bytes]) -> str | None:
        caller = self.caller_in(headers)
        return caller.tenant if caller else None

    def caller_in(self, headers: Mapping[bytes, bytes]) -> Caller | None:
        """By the first valid key: as OpenAI's clients send one, or Anthropic's, or Azure's."""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = [bearer] if scheme.lower() == b"bearer" else []
        offered += [headers[name] for name in (b"x-api-key", b"api-key") if name in headers]
        for key in offered:
            if caller := self._callers.get(digest_of(key.strip())):
                return caller
        return None if self._is_closed or self.awaits_roster else Caller(DEFAULT_TENANT)

    def _give(self, key: str, caller: Caller) -> bool:
        return self._given.setdefault(digest_of(key.encode()), caller) == caller


class Authentication:
    """Plain ASGI middleware, which neither slows a stream nor hides a hang-up."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (path := scope["path"]) not in OPEN_PATHS:
            caller = self._keys.caller_in(dict(scope["headers"]))
            if caller is None:
                app = self._refusal(path)
            else:
                scope["state"]["tenant"], scope["state"]["is_admin"] = caller
                if not caller.is_admin and f"{path}/".startswith(f"{ADMIN_PREFIX}/"):
                    app = error_response(admin_key_required(), {}, path)
        await app(scope, receive, send)

    def _refusal(self, path: str) -> ASGIApp:
        if self._keys.awaits_roster:
            message = "The store, which has the keys, has not been reachable yet."
            error = RequestError(message, status=503, code="store_unavailable", retry_after=1)
            return error_response(error, {}, path)
        message = (
            "A valid API key is required, as 'Authorization: Bearer <key>', "
            "'x-api-key: <key>' or 'api-key: <key>'."
        )
        error = RequestError(message, status=401, code="invalid_api_key")
        return error_response(error, {"www-authenticate": "Bearer"}, path)


def admin_key_required() -> RequestError:
    message = "This takes an admin key: one of --admin-keys, or the one in serve's --data-dir."
    return RequestError(message, status=403, code="admin_key_required")


def is_tenant_name(text: str) -> bool:
    """Other text never becomes part of a key in the store."""
    return re.fullmatch(_TENANT, text) is not None


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
