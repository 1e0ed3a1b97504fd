"""Add, list and revoke tenants' API keys."""

from typing import Annotated

import typer

from tokenmill_ops.admin.settings import AdminSettings


def add(
    settings: AdminSettings,
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="A new or a known tenant.")],
) -> None:
    """Make a key, and show it this once. From the first on, every request needs a key."""
    from tokenmill_ops.admin.session import Record, Session

    with Session(settings) as session:
        added = session.call("POST", "/admin/keys", Record, body={"tenant": tenant})
        shown = {name: added[name] for name in ("id", "tenant", "key")}
        lines = [f"{name.capitalize():<7} {value}" for name, value in shown.items()]
        session.print_record(shown, [*lines, "", "Copy the key now: it cannot be shown again."])


def list_(settings: AdminSettings) -> None:
    """List the keys that were added, oldest first. Those of --api-keys are not among them."""
    from tokenmill_ops.admin.session import Session, moment

    with Session(settings) as session:
        session.print_list(
            session.read_list("/admin/keys"),
            ["Id", "Tenant"],
            ["Created (UTC)"],
            lambda key: (key["id"], key["tenant"], moment(key["created_at"])),
        )


def revoke(
    settings: AdminSettings,
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As `keys list` shows it.")],
) -> None:
    """Refuse new requests with a key. Its jobs go on."""
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        key = session.act("DELETE", "keys", key_id)
        session.print_record(key, [f"Revoked {key['id']} of {key['tenant']}."])


COMMANDS = (add, list_, revoke)
