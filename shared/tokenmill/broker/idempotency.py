"""Idempotency keys. They span pools, so one is reserved first and its job is submitted second.

A crash between the two leaves a key that names no job yet. The retry submits under that name.
"""

import math

from tokenmill.broker.store import Store


class KeyConflict(Exception):
    """The key stands for a different request."""


async def find_job_id(store: Store, key: str, digest: str) -> str | None:
    """The job id that `key` stands for, if it is reserved."""
    return _job_id(await store.command("GET", key), digest)


async def reserve_job_id(store: Store, key: str, digest: str, job_id: str, seconds: float) -> str:
    """`job_id`, unless an equal request reserved the key first.

    The sweep deletes a key along with its job; `seconds` bounds a key that it misses.
    """
    milliseconds = math.ceil(seconds * 1000)
    if await store.command("SET", key, f"{digest} {job_id}", "NX", "PX", milliseconds):
        return job_id
    return await find_job_id(store, key, digest) or job_id


async def keep_key(store: Store, key: str, seconds: float) -> None:
    """Sets how long a key lasts from now."""
    await store.command("PEXPIRE", key, math.ceil(seconds * 1000))


def _job_id(value: bytes | None, digest: str) -> str | None:
    if value is None:
        return None
    reserved_digest, job_id = value.decode().split()
    if reserved_digest != digest:
        raise KeyConflict
    return job_id
