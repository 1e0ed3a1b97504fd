"""Log output, as text or JSON. Lines name jobs by id and never hold a prompt.

Pass a job's id as an argument of the message, and it becomes the `job_id` field. Pass any other
fields as `extra={"fields": {...}}`.
"""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenmill.jobs import pool_of

_PACKAGES = ("tokenmill", "tokenmill_api", "tokenmill_worker", "tokenmill_ops")


def configure_logging(level: str, log_format: Literal["text", "json"] = "text") -> None:
    """Sends every logger's output to stderr: ours from `level` up, and libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # It installs a handler of its own, which would print each line a second time.
    logging.getLogger("huggingface_hub").handlers.clear()
    if log_format == "json":
        disable_progress_bars()  # transformers follows this setting too
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


class TextFormatter(logging.Formatter):
    """Only a record's own first line starts at the margin, whatever text the record holds."""

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record)} {record.levelname} {record.name}: {record.getMessage()}"
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n  | ".join(printable(line) for line in (head.rstrip("\n"), *trace))


class JsonFormatter(logging.Formatter):
    """One object a line, in ASCII, so that no reader finds a line break inside it."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if job_id := _job_id(record):
            entry["job_id"] = job_id
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        for name, value in getattr(record, "fields", {}).items():
            entry.setdefault(name, value)
        return json.dumps(entry, default=str)


def printable(text: str) -> str:
    """Spells out line breaks, terminal escapes and all else that does not show as itself."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _job_id(record: logging.LogRecord) -> str | None:
    return next((arg for arg in record.args or () if isinstance(arg, str) and pool_of(arg)), None)
