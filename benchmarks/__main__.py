"""Runs the benchmarks that docs/performance.md reports. Nothing else should be running."""

import argparse
import inspect
import os
from pathlib import Path

from benchmarks import (
    attached,
    backlog,
    batch_scale,
    costly,
    embeddings,
    front_end,
    latency,
    memory,
    overheads,
    roofline,
    scheduling,
    store_load,
    throughput,
)
from harness.engines import PROGRAMS

BENCHMARKS = {
    function.__name__: function
    for function in (
        *(throughput.standard, throughput.large, throughput.steadiness, throughput.general),
        *(roofline.roofline, embeddings.embeddings),
        *(overheads.logprobs, overheads.queue, overheads.speculation),
        *(latency.prefix, latency.beside_a_batch, latency.start_up, latency.failover),
        *(attached.attached, attached.sidecar),
        costly.beside_a_costly_job,
        *(front_end.streaming, front_end.open_streams),
        *(store_load.store_load, store_load.shards, backlog.backlog),
        *(scheduling.affinity, scheduling.fairness),
        *(memory.memory, batch_scale.batch_scale),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--peer", help="other servers with the 135M in 16 bits: NAME=URL,...")
    parser.add_argument("--peer-int8", help="the same with the 135M quantised")
    parser.add_argument("--peer-large", help="the same with the 1.7B quantised")
    parser.add_argument("--engine", choices=PROGRAMS, help="the only one for `attached`")
    parser.add_argument("--chart", type=Path, help="where `standard` draws its SVG chart")
    parser.add_argument("--trace", type=Path, help="requests for `affinity` to replay")
    options = vars(parser.parse_args())
    if unknown := set(options["names"]) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for name in options["names"] or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        print(f"## {name}\n\n{inspect.getdoc(benchmark)}\n", flush=True)
        wanted = inspect.signature(benchmark).parameters.keys() & options.keys()
        benchmark(**{option: options[option] for option in wanted})


if __name__ == "__main__":
    main()
