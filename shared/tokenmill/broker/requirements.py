"""What tokenmill needs of a server, which every process tries at its start."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from redis import exceptions

from tokenmill.broker.errors import StoreFull, StoreUnavailable, is_outage
from tokenmill.broker.keys import idempotency_key
from tokenmill.broker.primaries import Primary
from tokenmill.broker.scripts import load_script
from tokenmill.errors import StartupError

_OLDEST_VERSION = 7
_REPLY_SECONDS = 5
_SILENCE = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)
# How Redis 7.0, its successors and Valkey word a missing permission, and the rule that grants it.
_ACL_RULES = {
    r"(no permissions to|can't) run th": "+{command}",
    r"(?i)(no permissions to|can't) (access|publish)[a-z ]* channel": "&tokenmill:*",
    r"(?i)(no permissions to|can't) access.* keys?\b": "~tokenmill:*",
}


class _Refusal(NamedTuple):
    command: str
    cause: str

    @property
    def acl_rule(self) -> str | None:
        rules = (rule for wording, rule in _ACL_RULES.items() if re.search(wording, self.cause))
        return next(rules, "").format(command=self.command.lower().replace(" ", "|")) or None


async def check_primary(primary: Primary, public_url: str) -> None:
    """Raises StartupError with all that the server lacks."""
    name = f"Redis at {public_url}" + (f" (node {primary.node})" if primary.node else "")
    refusals: list[_Refusal] = []
    try:
        info = await primary.command("INFO")
    except exceptions.ResponseError as error:
        refusals.append(_Refusal("INFO", str(error)))
    else:
        if fault := _wrong_kind(info, is_cluster=bool(primary.node)):
            raise StartupError(f"{name} {fault}")
    refusals += await _try_scripts(primary) + await _try_channels(primary)
    if refusals:
        raise StartupError(f"{name} refuses {_describe(refusals)}")


async def unsafe_settings_of(primary: Primary) -> list[str]:
    info = await primary.command("INFO")
    found = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        found.append(f"may evict jobs (maxmemory-policy {policy}): set it to noeviction")
    if not info.get("aof_enabled"):
        found.append("has no persistence for recent jobs: set appendonly yes")
        return found
    with suppress(exceptions.ResponseError):  # hosted stores often hide CONFIG
        config = await primary.command("CONFIG GET", "appendfsync")
        if (fsync := config.get("appendfsync", "always")) != "always":
            found.append(f"may lose its last writes (appendfsync {fsync}): set it to always")
    return found


def _wrong_kind(info: dict[str, Any], *, is_cluster: bool) -> str | None:
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < _OLDEST_VERSION:
        return f"is {version}; tokenmill needs {_OLDEST_VERSION} or later"
    if info.get("cluster_enabled") and not is_cluster:
        return "is a cluster: use redis+cluster://"
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        return "is a sentinel: use redis+sentinel://"
    if info.get("role") == "slave":
        return "is a replica, which takes no writes: use the primary's address"
    return None


async def _try_scripts(primary: Primary) -> list[_Refusal]:
    script = load_script("try_commands")
    refusals: list[_Refusal] = []
    with _noting(refusals, "EVAL"):
        for command, cause in await primary.command("EVAL", script.source, 1, primary.key):
            refusals.append(_Refusal(command.decode(), cause.decode()))
    with _noting(refusals, "EVALSHA"), suppress(exceptions.NoScriptError):
        await primary.command("EVALSHA", "0" * len(script.digest), 1, primary.key)
    with _noting(refusals, "GET"):  # the only keys outside the pools
        await primary.command("GET", idempotency_key("", ""))
    return refusals


async def _try_channels(primary: Primary) -> list[_Refusal]:
    refusals: list[_Refusal] = []
    connection = await primary.connect(primary.key)
    try:
        for command in ("PING", "SSUBSCRIBE", "SUNSUBSCRIBE"):
            with _noting(refusals, command):
                async with asyncio.timeout(_REPLY_SECONDS):
                    await connection.send_command(command, primary.key)
                    await connection.read_response()
    finally:
        await connection.disconnect()
    return refusals


@contextmanager
def _noting(refusals: list[_Refusal], command: str) -> Iterator[None]:
    """A server that is full, or waits for its cluster, says so only if the command is allowed."""
    try:
        yield
    except (StoreFull, exceptions.OutOfMemoryError):
        pass
    except (StoreUnavailable, exceptions.RedisError, OSError) as failure:
        error = failure.__cause__ if isinstance(failure, StoreUnavailable) else failure
        # A proxy may hang up on a command that it does not know, or never answer it.
        if isinstance(error, _SILENCE) or not is_outage(error or failure):
            refusals.append(_Refusal(command, str(failure) or "no reply in time"))


def _describe(refusals: list[_Refusal]) -> str:
    commands = ", ".join(dict.fromkeys(each.command for each in refusals))
    parts = [f"{commands}, which tokenmill needs"]
    if rules := " ".join(dict.fromkeys(filter(None, (each.acl_rule for each in refusals)))):
        parts.append(f"add {rules} to its user's ACL rules")
    parts += [f"the cause: {each.cause}" for each in refusals if not each.acl_rule][:1]
    return "; ".join(parts)
