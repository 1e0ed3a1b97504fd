"""Logs the endings that the store decided, which no worker may have seen."""

import logging

import msgspec

from tokenmill.jobs import Lane, Status

logger = logging.getLogger(__name__)


class _Ending(msgspec.Struct, array_like=True):
    """As accounting.lua notes it."""

    job_id: str
    status: Status
    code: str
    tenant: str
    lane: Lane
    output_tokens: int
    milliseconds: int


def log_ending(noted: bytes) -> None:
    """With the fields of a worker's line, as far as the store knows them."""
    ending = msgspec.json.decode(noted, type=_Ending)
    error = ending.code if ending.status is Status.FAILED else None
    fields = {
        "status": ending.status,
        "error": error,
        "tenant": ending.tenant,
        "lane": ending.lane,
        "output_tokens": ending.output_tokens,
        "seconds": ending.milliseconds / 1000,
    }
    logger.log(
        logging.WARNING if error else logging.INFO,
        "job %s of %s %s after %.2f s, with %d output tokens",
        ending.job_id,
        ending.tenant,
        f"{ending.status} ({error})" if error else ending.status,
        fields["seconds"],
        ending.output_tokens,
        extra={"fields": fields},
    )
