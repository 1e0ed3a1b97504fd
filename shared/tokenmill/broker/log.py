"""Reads a job's log in order, and proves that each entry continues what was read before.

An entry is a mark, and then one or more events, one a line. The mark is a hash of every event up
to its last. It is chained event by event, so it does not depend on how they are put into entries.
"""

from collections.abc import Iterable
from hashlib import sha1

from tokenmill.broker.store import Store
from tokenmill.events import Ended, Event, decode_event
from tokenmill.jobs import Status

LOG_FORMAT = 2
"""In format 1, every entry has one event."""

_PAGE_BYTES = 256 * 1024
_MARK_BYTES = 8

JOB_LOST = Ended(Status.FAILED, "job_lost", "The store no longer has this job.")
LOG_DIVERGED = Ended(
    Status.FAILED,
    "log_diverged",
    "The store lost the end of this job's log, and the job went on differently from what was "
    "already sent. Read the job again from its start.",
)


def mark_after(mark: bytes, events: Iterable[bytes]) -> bytes:
    for event in events:
        mark = sha1(mark + event, usedforsecurity=False).hexdigest()[:_MARK_BYTES].encode()
    return mark


def events_in(entries: Iterable[bytes]) -> list[bytes]:
    return [event for entry in entries for event in entry[_MARK_BYTES:].split(b"\n")]


def is_ending(entry: bytes) -> bool:
    """An ending has an entry to itself."""
    return entry.startswith(b'["e"', _MARK_BYTES)


class LogReader:
    """Returns each event once. The last is `Ended`: the job's own, or one of the two above."""

    def __init__(self, store: Store, pool: str, job_id: str) -> None:
        self._store = store
        self._pool = pool
        self._job_id = job_id
        self._mark = b""
        self.position = 0
        """The number of events read."""
        self.has_ended = False
        self.has_more = True
        """False once a page has reached the end of the log as it then stood."""
        self.is_unheard = False
        """As of the last page: the job is written seldom, since no stream is known to listen."""

    async def read_page(self) -> list[Event]:
        found = await self._store.run(
            "read_log", self._pool, self._job_id, self.position, _PAGE_BYTES
        )
        if found is None:
            return [self.end(JOB_LOST)]
        status, length, entries, last, is_unheard = found
        events = self.accept_entries(entries, last) or []
        self.is_unheard = bool(is_unheard)
        self.has_more = not self.has_ended and length > self.position and bool(events)
        if not self.has_ended and not self.has_more and Status(status.decode()).is_final:
            events.append(self.end(LOG_DIVERGED))
        return events

    def accept_entries(self, entries: list[bytes], last: int) -> list[Event] | None:
        """The new events of entries that end with event number `last`. None after a gap."""
        encoded, num_new = events_in(entries), last - self.position
        if num_new <= 0 or self.has_ended:
            return []
        if num_new > len(encoded):
            return None
        mark = mark_after(self._mark, encoded[-num_new:])
        if mark != entries[-1][:_MARK_BYTES]:
            return [self.end(LOG_DIVERGED)]
        self._mark, self.position = mark, last
        events = list(map(decode_event, encoded[-num_new:]))
        if type(ending := events[-1]) is Ended:
            self.end(ending)
        return events

    def accept(self, entry: bytes) -> Event:
        """Reads an entry that holds just the event after `position`."""
        return (self.accept_entries([entry], self.position + 1) or [LOG_DIVERGED])[0]

    def end(self, ending: Ended) -> Ended:
        """Stops reading, with this as the last event."""
        self.has_ended, self.has_more = True, False
        return ending
