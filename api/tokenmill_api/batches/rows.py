"""From a row to its job, by the way of a live request, and from the job's log to its result."""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from tokenmill.broker.producer import EndedJob
from tokenmill.broker.roster import Roster, read_offers, read_roster
from tokenmill.broker.shards import is_shard_of
from tokenmill.errors import RequestError
from tokenmill.events import Ended
from tokenmill.jobs import Lane, Status
from tokenmill_api.batches.scratch import Result
from tokenmill_api.dialects.base import Body
from tokenmill_api.dialects.endings import ending_error
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.dialects.rendering import pack
from tokenmill_api.jobs.history import History, recall
from tokenmill_api.jobs.pools import Pool, Pools
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.jobs.submit import Submission, make_job
from tokenmill_api.ledger.records import Batch
from tokenmill_api.limits import decode_json

logger = logging.getLogger(__name__)

_UNEXPECTED = "The server met an error, which is in its log."
_STRANDED = ("model_changed", "context_length_exceeded")
# For this long after a front end last served a model, its rows wait for chores that have it.
_OFFER_SECONDS = 600


class Awaited(NamedTuple):
    """The fleet serves a row's model, but this process does not."""

    pool: str


def job_id_for(batch: Batch, row: int, pool: str) -> str:
    """Always the same, so that feeding a row twice queues it once."""
    suffix = batch.id.removeprefix(Batch.id_prefix)
    digest = hashlib.sha256(f"{suffix} {row}".encode()).hexdigest()
    return f"job_{suffix[:14]}{pool}{digest[:24]}"


class RowReader:
    """Made on the event loop. Its methods block, and run on another thread."""

    def __init__(self, pools: Pools, *, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._pools = pools
        self._loop = asyncio.get_running_loop()
        self._roster = Roster()
        self._warned_of: set[str] = set()
        self._awaited: dict[str, str] = {}  # the pool of each name

    async def look_for_models(self) -> None:
        """Learns which of the fleet's models this process lacks. It runs on the event loop."""
        store, since = self._pools.store, time.time() - _OFFER_SECONDS
        offers, self._roster = await read_offers(store), await read_roster(store, self._roster)
        stored = self._roster.models
        known = {it.name: pool for pool, it in offers.items() if it.at > since}
        known |= {name: model.pool for name, model in stored.items()}
        removed = {name for name, model in stored.items() if model.is_removed}
        self._awaited = {
            name: pool
            for name, pool in known.items()
            if name not in removed and not self._pools.serves(name)
        }

    def awaits(self, shard: str) -> bool:
        return any(is_shard_of(pool, shard) for pool in self._awaited.values())

    def prepare(self, batch: Batch, row: int, raw_body: bytes) -> Reply | Result | Awaited:
        """The row's job, or the error that a live request would have had."""
        try:
            body = decode_json(raw_body)
            request = DIALECTS[batch.endpoint].parse(body).as_batch_row()
            model = request.delivery().model
            if model in self._awaited:
                self._warn_once(model)
                return Awaited(self._awaited[model])
            pool = self._pools.named(model)
        except Exception as error:
            return _refused(batch, row, error)
        try:
            request, history = self._recall(request, batch.tenant)
        except RequestError as error:  # the store's absence is not the row's fault
            return _refused(batch, row, error)
        submission = Submission(url=batch.endpoint, body=body, tenant=batch.tenant, lane=Lane.BATCH)
        try:
            job_id = job_id_for(batch, row, pool.id)
            return make_job(
                job_id, pool, submission, request, history.items, is_strict=self._is_strict
            )
        except Exception as error:
            return _refused(batch, row, error)

    def _warn_once(self, model: str) -> None:
        if model not in self._warned_of:
            self._warned_of.add(model)
            logger.warning("rows for %s wait for a chores process that has this model", model)

    def _recall(self, request: Body, tenant: str) -> tuple[Body, History]:
        delivery = request.delivery()
        if delivery.continues is None and not delivery.refers_to:  # spares a trip to the loop
            return request, History()
        loading = recall(self._pools, request, tenant)
        return asyncio.run_coroutine_threadsafe(loading, self._loop).result()


def is_stranded(ended: EndedJob) -> bool:
    """Whether the fleet has changed under a row. Nobody has read it, so it can start again."""
    ending = ended.events[-1]
    return isinstance(ending, Ended) and ending.code in _STRANDED


def render(
    batch: Batch, row: int, pool: Pool, ended: EndedJob, usage: Counter[str]
) -> Result | None:
    """Adds a success's tokens to `usage`. None for a row that the batch's window cut short."""
    events = ended.events
    match events[-1:]:
        case [Ended(status=Status.COMPLETED)]:
            pass
        case [Ended(status=Status.EXPIRED)]:
            return None
        case [Ended() as ending]:
            return _failed(batch, row, ended.job.id, ending_error(ending))
    try:
        tokenizer = pool.model.card.tokenizer
        renderer = DIALECTS[batch.endpoint].renderer(
            ended.job, ended.view, tokenizer, streaming=False
        )
        renderer.fold(events)
        body = renderer.packed_body(Status.COMPLETED)
        response: dict[str, Any] = {"status_code": 200, "request_id": ended.job.id, "body": body}
        if renderer.ignored:  # a row has no headers
            response["ignored"] = renderer.ignored
        result = Result(row, True, bytes(pack({"response": response, "error": None})))
    except Exception as error:
        return _refused(batch, row, error)
    usage.update(renderer.usage()._asdict())
    return result


def _refused(batch: Batch, row: int, error: Exception) -> Result:
    """Whatever goes wrong with one row, the others go on."""
    if not isinstance(error, RequestError):
        logger.error("row %d of %s failed", row + 1, batch.id, exc_info=error)
        error = RequestError(_UNEXPECTED, status=500)
    cause = error.code or error.kind
    fields = {"status": error.status, "error": cause, "tenant": batch.tenant, "batch_id": batch.id}
    message = "row %d of %s refused with %d (%s)"
    logger.info(message, row + 1, batch.id, error.status, cause, extra={"fields": fields})
    return _failed(batch, row, "", error)


def _failed(batch: Batch, row: int, job_id: str, error: RequestError) -> Result:
    body = DIALECTS[batch.endpoint].error_body(error)
    fields = {
        "response": {"status_code": error.status, "request_id": job_id, "body": body},
        "error": {"code": error.code or error.kind, "message": error.message},
    }
    return Result(row, False, msgspec.json.encode(fields))
