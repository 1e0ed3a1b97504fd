from datetime import date
from typing import Annotated, Self

import typer
from pydantic import model_validator

from tokenmill_ops.admin.settings import AdminSettings

_FIGURES = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


class UsageSettings(AdminSettings):
    tenant: str | None = None
    """Only this tenant's usage."""
    since: date | None = None
    """The first day, in UTC, as YYYY-MM-DD."""
    until: date | None = None
    """The last day, likewise."""

    @model_validator(mode="after")
    def _check_days(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("--since is after --until")
        return self


def usage(
    settings: UsageSettings,
    # Not a setting, whose variable would be the TOKENMILL_MODEL that is meant for servers.
    model: Annotated[
        str | None,
        typer.Option(
            envvar="TOKENMILL_USAGE_MODEL",
            show_envvar=False,
            metavar="TEXT",
            help="Only this model's usage.  [env: TOKENMILL_USAGE_MODEL]",
        ),
    ] = None,
) -> None:
    """Show requests and tokens by day, tenant and model. A tenant's key shows its own."""
    from tokenmill_ops.admin.session import Record, Session

    filters = {"model": model, "since": settings.since, "until": settings.until}
    with Session(settings) as session:
        caller = session.call("GET", "/key", Record)
        if caller.get("admin") or settings.tenant not in (None, caller.get("tenant")):
            rows = session.read_list("/admin/usage", tenant=settings.tenant, **filters)
        else:
            rows = session.read_list("/usage", **filters)
        session.print_list(
            rows,
            ["Day", "Tenant", "Model"],
            ["Requests", "Prompt tokens", "Cached", "Output tokens"],
            lambda row: (
                row["day"],
                row["tenant"],
                row["model"],
                *(f"{row[n]:,}" for n in _FIGURES),
            ),
        )
