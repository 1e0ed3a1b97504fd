"""What `tokenmill serve` prints when it is ready."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from tokenmill.broker.roster import Roster
from tokenmill.logs import printable
from tokenmill_ops.admin.settings import AdminSettings


def offer_request(url: str, has_chat: Mapping[str, bool], roster: Roster, needs_key: bool) -> str:
    """`has_chat` is for the models of the flags. Every model takes a completion."""
    served = {name: chat for name, chat in has_chat.items() if name not in roster.models}
    oldest_first = sorted(roster.models.values(), key=lambda model: model.at)
    served |= {model.name: False for model in oldest_first if not model.is_removed}
    if not served:
        return "An admin has removed every model. Add one with `tokenmill models add NAME=SOURCE`."
    model = next(iter(served))
    route, body = "completions", {"prompt": "Once upon a time", "max_tokens": 64}
    if served[model]:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    request = json.dumps({"model": model, **body, "temperature": 0, "stream": True})
    key = '-H "Authorization: Bearer $TOKENMILL_API_KEY" ' if needs_key or roster.tenants else ""
    return (
        f"  curl -N {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(request)}"
    )


def offer_administration(data_dir: Path, key_file: Path | None) -> str:
    """`key_file` is the one that `serve` keeps, if it does."""
    usual = AdminSettings.model_fields["data_dir"].get_default(call_default_factory=True)
    command = "tokenmill models list"
    if data_dir != usual:
        command += f" --data-dir {shlex.quote(str(data_dir))}"
    key = f"They find the admin key in {key_file}" if key_file else "Give an admin key as --api-key"
    return (
        "To administer it, use `tokenmill keys`, `jobs`, `workers`, `models` and `usage`.\n"
        f"{printable(key)}:\n\n  {printable(command)}"
    )
