"""Reads a job's log in order, and proves that each entry continues what was read before."""

from hashlib import sha1

from tokenmill.broker.store import Store
from tokenmill.events import Ended, Event, decode_event
from tokenmill.jobs import Status

_PAGE_ENTRIES = 512
_MARK_BYTES = 8

JOB_LOST = Ended(Status.FAILED, "job_lost", "The store no longer has this job.")
LOG_DIVERGED = Ended(
    Status.FAILED,
    "log_diverged",
    "The store lost the end of this job's log, and the job went on differently from what was "
    "already sent. Read the job again from its start.",
)


class LogReader:
    """Returns each event once. The last is `Ended`: the job's own, or one of the two above."""

    def __init__(self, store: Store, pool: str, job_id: str) -> None:
        self._store = store
        self._pool = pool
        self._job_id = job_id
        self._mark = b""
        self.position = 0
        """The number of entries read."""
        self.has_ended = False
        self.has_more = True
        """False once a page has reached the end of the log as it then stood."""

    async def read_page(self) -> list[Event]:
        found = await self._store.run(
            "read_log", self._pool, self._job_id, self.position, _PAGE_ENTRIES
        )
        if found is None:
            return [self.end(JOB_LOST)]
        status, length, entries = found
        events = [self.accept(entry) for entry in entries if not self.has_ended]
        self.has_more = not self.has_ended and length > self.position and bool(entries)
        if not self.has_ended and not self.has_more and Status(status.decode()).is_final:
            events.append(self.end(LOG_DIVERGED))
        return events

    def accept(self, entry: bytes) -> Event:
        """Reads the entry after `position`."""
        mark, payload = entry[:_MARK_BYTES], entry[_MARK_BYTES:]
        expected = sha1(self._mark + payload, usedforsecurity=False).hexdigest()[:_MARK_BYTES]
        if mark != expected.encode():
            return self.end(LOG_DIVERGED)
        self._mark = mark
        self.position += 1
        event = decode_event(payload)
        return self.end(event) if type(event) is Ended else event

    def end(self, ending: Ended) -> Ended:
        """Stops reading, with this as the last event."""
        self.has_ended, self.has_more = True, False
        return ending
