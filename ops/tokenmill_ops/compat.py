"""Where released names are now. `tokenmill.old_names` has the notation."""

from typing import Any

OLD_NAMES = {
    "bench.client:Reply": "bench.client:TimedReply",
    "supervisor.preflight:check_model": "compat:check_model",
}


def check_model(model: str, **options: Any) -> bool:
    """`read_model`, which returns whether the model has a chat template."""
    from tokenmill_ops.supervisor.preflight import read_model

    return bool(read_model(model, **options).tokenizer_config.get("chat_template"))
