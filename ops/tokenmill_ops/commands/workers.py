"""Retire a worker, wherever it runs."""

from typing import Annotated

import typer

from tokenmill_ops.admin.settings import AdminSettings


def drain(
    settings: AdminSettings,
    worker_id: Annotated[str, typer.Argument(metavar="ID", help="As `tokenmill status` shows it.")],
) -> None:
    """Have a worker hand its jobs on and exit. `serve` replaces it if --workers asks for that."""
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        worker = session.act("POST", "workers", worker_id, "/drain")
        session.print_record(worker, [f"Worker {worker['id']} of {worker['model']} is draining."])


COMMANDS = (drain,)
