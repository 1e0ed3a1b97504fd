"""What `tokenmill serve` prints when it is ready."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from tokenmill.broker.roster import Roster
from tokenmill.catalog import ModelCard
from tokenmill.logs import printable
from tokenmill_ops.admin.settings import AdminSettings

_STREAMED = {"temperature": 0, "stream": True}
_BODIES: dict[str, dict[str, object]] = {
    "chat/completions": {"messages": [{"role": "user", "content": "Hello!"}], **_STREAMED},
    "completions": {"prompt": "Once upon a time", "max_tokens": 64, **_STREAMED},
    "embeddings": {"input": "Hello!"},
    "rerank": {"query": "What grinds grain?", "documents": ["A mill.", "A cat."]},
}


def route_to_try(card: ModelCard, with_own_template: Collection[str]) -> tuple[str, str]:
    """The model's name, and a route that it answers."""
    if card.pooler:
        return card.name, "embeddings" if card.task == "embed" else "rerank"
    has_chat = card.tokenizer_config.get("chat_template") or card.name in with_own_template
    return card.name, "chat/completions" if has_chat else "completions"


def offer_request(url: str, routes: Mapping[str, str], roster: Roster, needs_key: bool) -> str:
    """`routes` is for the models of the flags. An admin's is taken to generate."""
    served = {name: route for name, route in routes.items() if name not in roster.models}
    oldest_first = sorted(roster.models.values(), key=lambda model: model.at)
    served |= {model.name: "completions" for model in oldest_first if not model.is_removed}
    if not served:
        return "An admin has removed every model. Add one with `tokenmill models add NAME=SOURCE`."
    model, route = next(iter(served.items()))
    request = json.dumps({"model": model, **_BODIES[route]})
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
