"""Which settings of `serve` a process gets. They travel as variables, out of sight of `ps`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill_ops.flags import variable_for
from tokenmill_ops.supervisor.settings import ServeSettings

_CLIENTS_ONLY = ("api_key",)
# Release 1 split these flags of `serve` at their commas. It is still done where that worked, which
# is where every part has the form of a whole value.
_WHOLE_VALUES = {
    "api_keys": r"[A-Za-z0-9][\w.-]*:.+",
    "webhooks": r"[A-Za-z0-9][\w.-]*:[^:]+:https?://.+",
    "logits_processor": r".+",
    "tenant_max_queued_jobs": r".+",
    "tenant_tokens_per_minute": r".+",
}


def variables_for(names: Collection[str], variables: Mapping[str, str]) -> dict[str, str]:
    """For a process that reads the settings of these names, so that it holds no other's secret.

    The others are empty, which also hides those of the supervisor's own environment.
    """
    others = {*ServeSettings.model_fields, *_CLIENTS_ONLY} - {*names}
    return {**variables, **dict.fromkeys(map(variable_for, others), "")}


def split_lists(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Reads `--api-keys a:1,b:2` as two keys, and `--api-keys a:1,2` as one."""
    return dict(flags) | {
        name: [part for value in flags[name] or () for part in _split(value, form)]
        for name, form in _WHOLE_VALUES.items()
    }


def _split(value: str, form: str) -> list[str]:
    parts = [part.strip() for part in value.split(",") if part.strip()]
    return parts if all(re.fullmatch(form, part) for part in parts) else [value]
