"""docs/formats.md names the formats that `--reply-format` takes."""

import re
from pathlib import Path

from tokenmill_api.parsing.formats.registry import FORMATS


def test_the_table_has_every_format_and_no_other():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    table = page.partition("| Name |")[2].partition("\n\n")[0]
    cells = re.findall(r"^\| (`.+?`) \|", table, re.MULTILINE)
    assert sorted(re.findall("`(.+?)`", "".join(cells))) == sorted(FORMATS)
