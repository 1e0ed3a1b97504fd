"""Runs the scripts of this folder's lua/."""

from typing import Any

from tokenmill.broker.keys import LEDGER
from tokenmill.broker.store import Store, load_script


async def run_script(store: Store, name: str, *arguments: Any) -> Any:
    return await store.run(load_script(name, "tokenmill_api.ledger"), LEDGER, *arguments)
