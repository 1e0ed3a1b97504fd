"""Each tenant's webhook, as the operator set it. No message here quotes a URL or a secret."""

import base64
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokenmill.errors import StartupError

_ENTRY = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.-]{0,63}):([!-9;-~]+):(https?://[!-~]+)")
_BASE64_PREFIX = "whsec_"


@dataclass(frozen=True, slots=True)
class Destination:
    url: str = field(repr=False)
    keys: list[bytes] = field(repr=False, default_factory=list)
    """Several while a secret is being rotated."""

    def headers(self, event_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        """As the Standard Webhooks specification has them."""
        signed = f"{event_id}.{timestamp}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self.keys)
        return {
            "content-type": "application/json",
            "webhook-id": event_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": " ".join(f"v1,{digest.decode()}" for digest in digests),
        }


def parse_destinations(entries: Sequence[str]) -> dict[str, Destination]:
    """By tenant. Each entry is `tenant:secret:url`."""
    destinations: dict[str, Destination] = {}
    for number, entry in enumerate(entries, 1):
        try:
            tenant, key, url = _parse(entry)
            destination = destinations.setdefault(tenant, Destination(url))
            if destination.url != url:
                raise ValueError(f"gives the tenant {tenant!r} a second URL")
        except ValueError as error:
            hint = ". If a URL has a comma, make the variable a JSON array" if number > 1 else ""
            raise StartupError(f"entry {number} of TOKENMILL_WEBHOOKS {error}{hint}") from None
        destination.keys.append(key)
    return destinations


def _parse(entry: str) -> tuple[str, bytes, str]:
    match = _ENTRY.fullmatch(entry)
    if match is None or not _has_host(match[3]):
        raise ValueError("is not TENANT:SECRET:URL, with an http:// or https:// URL")
    tenant, secret, url = match.groups()
    if not secret.startswith(_BASE64_PREFIX):
        return tenant, secret.encode(), url
    try:
        key = base64.b64decode(secret.removeprefix(_BASE64_PREFIX), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise ValueError(
            f"has a secret that starts with {_BASE64_PREFIX} and is not base64 after it"
        )
    return tenant, key, url


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
