"""What differs between a file of requests and a table. The rest of a run is the same."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tokenmill.errors import StartupError
from tokenmill_ops.batch.stamps import Stamp
from tokenmill_ops.batch.worksheet import Result, Worksheet

NOT_RUN = "This row has not run."

Say = Callable[[str], None]
Stamper = Callable[[dict[str, Any]], Stamp | None]


class Faulty(StartupError):
    """The input has faults. Each argument describes one."""


class Rendered(NamedTuple):
    text: str
    stamp: Stamp
    cause: str
    """Why the row failed, if it did."""


class Layout(Protocol):
    endpoint: str
    has_own_ids: bool
    output_encoding: str
    drops_edits: bool
    """Whether the output that was last read holds something that a new one would not."""

    def read_input(self, sheet: Worksheet) -> None: ...

    def read_output(self, sheet: Worksheet, stamp_old: Stamper) -> Iterator[Result]:
        """The good results. `stamp_old` is for a line of the Batch API that has no stamp."""

    def heading(self) -> str: ...

    def render(self, cells: bytes, result: Result) -> Rendered: ...

    def name_row(self, custom_id: str) -> str: ...
