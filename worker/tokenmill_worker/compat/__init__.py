"""Where released names are now, and adapters for those whose shape has changed.

`tokenmill.old_names` has the notation. Nothing in the product uses the adapters.
"""

OLD_NAMES = {
    "assembly": "engine.build",
    "courier": "serving.exchange",
    "courier:Courier": "compat.courier:Courier",
    "engine:BatchingEngine": "engine.batching:BatchingEngine",
    "forward": "engine.passes",
    "holdings": "serving.held_jobs",
    "holdings:Holdings": "serving.held_jobs:HeldJobs",
    "job_stats": "telemetry.job_stats",
    "leases": "serving.leases",
    "leases:Lease": "compat.leases:Lease",
    "leases:displaced": "serving.room:displaced",
    "leases:free_room": "serving.room:free_room",
    "loop": "serving.compute_thread",
    "metrics": "telemetry.metrics",
    "model.capacity": "loading.capacity",
    "model.delegated": "loading.through_transformers",
    "model.gpu": "loading.gpu",
    "model.interface:Indices": "kernels.batch:Indices",
    "model.loader": "loading.loader",
    "observer": "serving.observer",
    "output": "text.output",
    "overlap": "engine.overlap",
    "packing": "scheduling.packing",
    "progress": "engine.choices",
    "report": "serving.report",
    "sampling.entries:BadWords": "sampling.bad_words:BadWords",
    "sampling.processors:ArgumentsT": "tokenmill.plugins:ArgumentsT",
    "sampling.processors:Processor": "tokenmill.plugins:Processor",
    "sampling.processors:Row": "tokenmill.plugins:Row",
    "service": "serving.service",
    "stops": "text.stops",
    "summary": "telemetry.summary",
}
