import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import typer
from pydantic import AfterValidator, AnyHttpUrl, Field, Json, SecretStr
from pydantic_settings import BaseSettings, NoDecode

from tokenmill.settings import ProcessSettings
from tokenmill_ops.flags import SettingsError, flag_for

_Endpoint: TypeAlias = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
]

# The flag is --schema, and pydantic has a deprecated method of that name.
warnings.filterwarnings("ignore", 'Field name "schema" in "(Table|Batch)Settings"')


def _check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("is not a text encoding, such as utf-8, cp1252 or utf-16") from None
    return name


def _check_delimiter(text: str) -> str:
    delimiter = "\t" if text in ("tab", r"\t") else text
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("must be one character other than a quote, or the word tab")
    return delimiter


class TableSettings(BaseSettings):
    model_config = ProcessSettings.model_config

    prompt: str | None = None
    """Read the input as a CSV table, and ask this of each row. {name} is the row's cell in the
    column of that name."""
    schema: Path | None = None  # type: ignore[assignment]
    """For a table: a file with the answers' JSON schema. Its fields become columns."""
    model: str | None = None
    """For a table: the model to ask. By default, the server's default."""
    system: str | None = None
    """For a table: a system message."""
    max_tokens: int | None = Field(None, ge=1)
    """For a table: the longest answer. By default, the server's limit."""
    temperature: float | None = Field(None, ge=0)
    """For a table: 0 takes the likeliest token each time. By default, the server's."""
    extra_body: Annotated[Json[dict[str, Any]] | None, NoDecode] = None
    """For a table: a JSON object of other chat parameters."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "utf-8"
    """For a table: the input's encoding, such as cp1252 or utf-16."""
    delimiter: Annotated[str, AfterValidator(_check_delimiter)] | None = None
    """For a table: a character, or the word tab. By default, what the header shows."""
    quotes: Literal["csv", "text"] | None = None
    """For a table: quotes enclose cells, as they do by default, or are text like any other."""
    decimal_comma: bool = False
    """For a table: write a schema's numbers as 0,5, for a spreadsheet that expects it."""


class BatchSettings(TableSettings):
    url: AnyHttpUrl = AnyHttpUrl("http://127.0.0.1:8000")
    """The server, with or without /v1."""
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    batch_endpoint: _Endpoint | None = None
    """What the rows are requests for. By default, what the first row says."""
    completion_window: str = "24h"
    """How long the batch may take: a number and one of s, m, h or d."""
    fresh: bool = False
    """Run every row again. The old output is kept under another name."""


def batch(
    settings: BatchSettings,
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="JSONL with one request a line, or a CSV table.")
    ],
    target: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="OUT", help="One result a row, in input order."),
    ],
) -> None:
    """Run a file of requests, or a prompt over a table, as a batch.

    Running it again runs only the rows without a good result.
    """
    from tokenmill_ops.batch.client import Client
    from tokenmill_ops.batch.run import run_batch
    from tokenmill_ops.batch.table import TableLayout, TableOptions

    table = None
    if settings.prompt is not None:
        if settings.batch_endpoint not in (None, TableLayout.endpoint):
            raise SettingsError(f"--batch-endpoint: a table's rows go to {TableLayout.endpoint}")
        parameters = settings.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)
        table = TableOptions(
            prompt=settings.prompt,
            schema=settings.schema,
            model=settings.model,
            system=settings.system,
            parameters=(settings.extra_body or {}) | parameters,
            encoding=settings.encoding,
            delimiter=settings.delimiter,
            quotes=settings.quotes,
            has_decimal_comma=settings.decimal_comma,
        )
    elif idle := sorted(settings.model_fields_set & TableSettings.model_fields.keys()):
        # Not an error: TOKENMILL_MODEL may be set for the server.
        print(f"Ignored without --prompt: {', '.join(map(flag_for, idle))}.", file=sys.stderr)
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    endpoint, window = settings.batch_endpoint, settings.completion_window
    with Client(str(settings.url), api_key) as client:
        status = run_batch(
            client, source, target, endpoint, window, table=table, is_fresh=settings.fresh
        )
    raise typer.Exit(status)
