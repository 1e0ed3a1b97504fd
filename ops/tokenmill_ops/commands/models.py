"""Add, list and remove models while the fleet runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tokenmill_ops.admin.settings import AdminSettings

# The front end answers once it has downloaded the model's configuration and tokenizer.
_ADD_SECONDS = 900


def add(
    settings: AdminSettings,
    model: Annotated[
        str,
        typer.Argument(metavar="NAME=SOURCE", help="As for --model: a folder or a hub's name."),
    ],
) -> None:
    """Serve another model, also after a restart. `serve` starts its workers."""
    from tokenmill_ops.admin.session import Record, Session

    body = {"model": _with_absolute_folder(model)}
    with Session(settings) as session:
        added = session.call("POST", "/admin/models", Record, body=body, seconds=_ADD_SECONDS)
        session.print_record(added, [f"Added {added['id']}, from {added['source']}."])


def list_(settings: AdminSettings) -> None:
    """List the models, with those that are loading, or are removed and still have jobs."""
    from tokenmill_ops.admin.session import Session

    columns = ("id", "status", "origin", "source", "live_workers", "unfinished_jobs")
    with Session(settings) as session:
        session.print_list(
            session.read_list("/admin/models"),
            ["Model", "Status", "Origin", "Source"],
            ["Workers", "Unfinished"],
            lambda model: ["-" if model[name] is None else model[name] for name in columns],
        )


def remove(
    settings: AdminSettings,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `models list` shows it.")],
) -> None:
    """Refuse new requests for a model. The jobs that it has accepted finish."""
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        model = session.act("DELETE", "models", name)
        session.print_record(model, [f"Removed {model['id']}. Its accepted jobs will finish."])


def _with_absolute_folder(model: str) -> str:
    """The server has another working directory, and no shell expands the `~` in `a/b=~/c`."""
    name, separator, source = model.partition("=")
    with suppress(OSError, RuntimeError):  # a name that is too long, or an unknown ~user
        path = source if separator else name
        if path and (folder := Path(path).expanduser()).is_dir():
            return f"{name}={folder.resolve()}"
    return model


COMMANDS = (add, list_, remove)
