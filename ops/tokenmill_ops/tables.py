"""Tables for a terminal or a pipe, in which a server's text stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from tokenmill.logs import printable

_PIPE_COLUMNS = 4096
_NARROWEST_FOLD = 8
_GAP = 2


class _WholeTable(Table):
    """Overflows a terminal that is too narrow, where rich would leave columns out."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        least = sum((column.min_width or 0) + _GAP for column in self.columns) - _GAP
        return super().__rich_console__(
            console, options.update_width(max(options.max_width, least))
        )


def open_console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPE_COLUMNS)


def make_table(
    names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]
) -> Table:
    """The first column is never folded, since other commands take what it holds.

    Print it with `crop=False`, so that a terminal that is too narrow loses nothing.
    """
    # A plain string would be read as rich's markup, and an escape code by the terminal.
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    table = _WholeTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate((*names, *figures)):
        is_figure = index >= len(names)
        is_whole = is_figure or index == 0
        widest = max((row[index].cell_len for row in cells), default=0)
        table.add_column(
            heading,
            justify="right" if is_figure else "left",
            overflow="fold",
            no_wrap=is_whole,
            min_width=max(len(heading), widest if is_whole else min(widest, _NARROWEST_FOLD)),
        )
    for row in cells:
        table.add_row(*row)
    return table


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.1f} s"
