"""Where released names are now. `tokenmill.old_names` has the notation."""

OLD_NAMES = {
    "bench.client:Reply": "bench.client:TimedReply",
}
