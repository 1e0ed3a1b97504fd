"""The prompt that a table's cells fill in, and the schema whose fields become columns."""

import json
import re
from pathlib import Path
from typing import Any

from tokenmill.errors import StartupError
from tokenmill_ops.batch.csv_file import column_name
from tokenmill_ops.batch.stamps import dig

# An empty object, or one that starts with a quoted key, is an example of JSON.
_PLACE = r"""\{(?!\s*\}|\s*["'][^{}]*["']\s*:)([^{}]*)\}"""
_COMBINED = {"allOf", "anyOf", "oneOf", "patternProperties"}


class Prompt:
    def __init__(self, text: str) -> None:
        # Nested JSON ends in }} too, so that is an escape only in a prompt that doubles braces.
        self._pattern = re.compile(r"\{\{|\}\}|" + _PLACE if "{{" in text else _PLACE)
        self._text = text
        names = [column_name(name) for name in self._pattern.findall(text) if name]
        self.columns = list(dict.fromkeys(names))
        if not self.columns:
            raise StartupError('--prompt names no column. Put one in single braces: "{text}"')

    def fill(self, cells: dict[str, str]) -> str:
        """Braces in the cells are text."""

        def replace(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            return re.sub(r"\r\n?", "\n", cells[column_name(match[1])])

        return self._pattern.sub(replace, self._text)


def load_schema(path: Path | None) -> tuple[dict[str, Any] | None, list[str]]:
    """The schema, and its fields. Any but a plain object's has none, and fills one column."""
    if path is None:
        return None, []
    try:
        schema = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StartupError(f"--schema: {path} is not JSON: {error}") from None
    for wrapper in ("json_schema", "schema"):  # as in a request's `response_format`
        if isinstance(dig(schema, wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or not _is_schema(schema):
        raise StartupError(
            f"--schema: {path} is not a JSON schema, such as "
            '{"type": "object", "properties": {"mood": {"type": "string"}}}'
        )
    root = dig(schema, *str(schema.get("$ref")).split("/")[1:]) if "$ref" in schema else None
    if isinstance(root, dict) and root is not schema:
        schema = {name: value for name, value in schema.items() if name != "$ref"} | root
    fields = schema.get("properties")
    if not (fields and isinstance(fields, dict)) or schema.keys() & _COMBINED:
        return schema, []
    # Any other field would be paid for, and have no column.
    return {"type": "object"} | schema | {"additionalProperties": False}, list(fields)


def _is_schema(schema: dict[str, Any]) -> bool:
    """An example of an answer would pass for a schema that allows anything."""
    return bool(schema.keys() & {"type", "properties", "enum", "const", "$ref", *_COMBINED})
