from pydantic import Field, HttpUrl, SecretStr
from pydantic_settings import BaseSettings

from tokenmill.settings import ProcessSettings


class StatusSettings(BaseSettings):
    model_config = ProcessSettings.model_config

    url: HttpUrl = HttpUrl("http://127.0.0.1:8000")
    """A front end, with or without /v1."""
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    watch: bool = False
    """Keep the tables up to date until Ctrl-C."""
    interval_seconds: float = Field(1, ge=0.1)
    """The time between two updates."""


def status(settings: StatusSettings) -> None:
    """Show a fleet's models, queues and workers."""
    from tokenmill_ops.status import FleetReader, show, watch

    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    with FleetReader(str(settings.url), api_key) as reader:
        if settings.watch:
            watch(reader, settings.interval_seconds)
        else:
            show(reader)
