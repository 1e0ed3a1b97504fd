"""The flags of every command that administers."""

from pathlib import Path
from typing import Literal

from pydantic import Field, HttpUrl, SecretStr
from pydantic_settings import BaseSettings

from tokenmill.settings import SubmitterSettings

DEFAULT_URL = "http://127.0.0.1:8000"


def _default_data_dir() -> Path:
    return Path(SubmitterSettings.model_fields["data_dir"].get_default(call_default_factory=True))


class AdminSettings(BaseSettings):
    model_config = SubmitterSettings.model_config

    url: HttpUrl | None = None
    """A front end, with or without /v1. By default the `serve` that runs with --data-dir, or
    else http://127.0.0.1:8000."""
    api_key: SecretStr | None = None
    """Sent as a bearer token. By default the admin key in --data-dir, which goes only to the
    `serve` that keeps it."""
    data_dir: Path = Field(default_factory=_default_data_dir)
    """The data directory of a `serve` on this machine."""
    format: Literal["table", "json"] = "table"
    """Text for people, or one JSON value."""
