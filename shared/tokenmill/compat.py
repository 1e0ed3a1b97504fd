"""Where released names are now. `tokenmill.old_names` has the notation."""

OLD_NAMES = {
    "events:LOWEST_LOGPROB": "logprobs:LOWEST_LOGPROB",
    "broker.consumer:Reply": "broker.consumer:ExchangeResult",
    "broker.fleet:wanted_workers": "scaling:wanted_workers",
}

_LEDGER_SCRIPTS = (
    *("add_chore", "agenda", "hold_chore", "release_chore", "take_chores"),
    *("add_record", "list_records", "read_record", "records", "remove_record"),
    *("cancel_batch", "commit_batch", "read_progress"),
)
OLD_SCRIPTS = {
    **dict.fromkeys(_LEDGER_SCRIPTS, "tokenmill_api.ledger"),
    **dict.fromkeys(("take_events", "watch_outboxes"), "tokenmill_api.webhooks"),
}
"""The packages of the scripts that `Store.run` once found by name in the broker's folder."""
