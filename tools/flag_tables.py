"""Writes the tables of docs/configuration.md from the settings classes. Run it with `make docs`."""

import os
import re
from pathlib import Path
from unittest import mock

from pydantic.fields import FieldInfo

from tokenmill_ops.cli import every_command
from tokenmill_ops.flags import choices_of, default_of, flag_for, settings_class_of, variable_for

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
FIELDS = {words: settings_class_of(each).model_fields for words, each in every_command().items()}


def rows_of(command: str) -> list[str]:
    with mock.patch.dict(os.environ, XDG_DATA_HOME="~/.local/share"):
        return [_row(name, field) for name, field in FIELDS[command].items()]


def with_current_tables(page: str) -> str:
    """Fills each `<!-- flags: COMMAND -->` block. `COMMAND - OTHER` leaves out OTHER's rows."""

    def fill(match: re.Match[str]) -> str:
        command, *others = match[1].split(" - ")
        listed = {row for other in others for row in rows_of(other)}
        rows = [row for row in rows_of(command) if row not in listed]
        header = ["| Flag and variable | Default | Meaning |", "|---|---|---|"]
        return "\n".join([f"<!-- flags: {match[1]} -->", *header, *rows, "<!-- end -->"])

    return re.sub(r"<!-- flags: ([a-z -]+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def _row(name: str, field: FieldInfo) -> str:
    default = f"`{default_of(field)}`" if default_of(field) else ""
    meaning = " ".join((field.description or "").split()).replace("|", r"\|")
    if choices := choices_of(field):
        meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{flag_for(name)}`<br>`{variable_for(name)}` | {default} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
