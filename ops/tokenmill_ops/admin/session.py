"""A command's calls, and its output in either format."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from tokenmill.logs import printable
from tokenmill_ops.admin.settings import AdminSettings
from tokenmill_ops.admin.target import find_target
from tokenmill_ops.front_end import FrontEnd, segment

Record = dict[str, Any]

_PAGE_SIZE = 100


class _Page(msgspec.Struct):
    data: list[Record]
    last_id: str | None = None
    has_more: bool = False


class Session(FrontEnd):
    def __init__(self, settings: AdminSettings) -> None:
        given = None if settings.api_key is None else settings.api_key.get_secret_value()
        target = find_target(str(settings.url) if settings.url else None, given, settings.data_dir)
        hint = target.why_no_key and f"no key was sent: {target.why_no_key}"
        super().__init__(target.url, target.api_key, hint=hint, is_direct=target.is_key_kept)
        self._is_json = settings.format == "json"

    def act(self, method: str, collection: str, name: str, action: str = "") -> Record:
        """On one key, job, worker or model."""
        return self.call(method, f"/admin/{collection}/{segment(name)}{action}", Record)

    def read_list(self, path: str, **query: object) -> list[Record]:
        return self.call("GET", path, _Page, query=query).data

    def read_pages(self, path: str, limit: int | None, **query: object) -> list[Record]:
        """A filtered page may be empty, and still have more after it."""
        found, after = list[Record](), None
        while limit is None or len(found) < limit:
            size = min(limit or _PAGE_SIZE, _PAGE_SIZE)
            page = self.call("GET", path, _Page, query={**query, "limit": size, "after": after})
            found += page.data
            if not page.has_more or page.last_id in (None, after):
                break
            after = page.last_id
        return found[:limit]

    def print_record(self, record: Mapping[str, Any], lines: Iterable[str]) -> None:
        print(json.dumps(record, indent=2) if self._is_json else "\n".join(map(printable, lines)))

    def print_list(
        self,
        records: Sequence[Record],
        names: Sequence[str],
        figures: Sequence[str],
        row_of: Callable[[Record], Sequence[object]],
    ) -> None:
        if self._is_json:
            print(json.dumps(records, indent=2))
            return
        from tokenmill_ops.tables import make_table, open_console  # slow to import

        open_console().print(make_table(names, figures, map(row_of, records)), crop=False)


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
