"""Runs a stand-in until it is interrupted or terminated."""

import argparse
import asyncio
import signal

from harness.stand_ins.options import Flaw, Options
from harness.stand_ins.registry import STAND_INS
from harness.stand_ins.server import StandIn
from tokenmill.catalog import open_model


def main() -> None:
    usual = Options()
    parser = argparse.ArgumentParser(prog="python -m harness.stand_ins", description=__doc__)
    parser.add_argument("engine", choices=STAND_INS)
    parser.add_argument("--model", required=True, help="the folder with the tokenizer")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--api-key")
    parser.add_argument("--token-seconds", type=float, default=usual.token_seconds)
    parser.add_argument("--context", type=int, default=usual.context)
    parser.add_argument("--max-sequences", type=int, default=usual.max_sequences)
    parser.add_argument("--weights", type=int, default=usual.weights)
    parser.add_argument("--flaw", type=Flaw, choices=Flaw, action="append", default=[])
    given = parser.parse_args()
    options = Options(
        api_key=given.api_key,
        token_seconds=given.token_seconds,
        context=given.context,
        max_sequences=given.max_sequences,
        weights=given.weights,
        flaws=frozenset(given.flaw),
    )
    asyncio.run(_serve(STAND_INS[given.engine](open_model(given.model), options), given.port))


async def _serve(stand_in: StandIn, port: int) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with stand_in.serve(port) as url:
        print(f"listening on {url}", flush=True)
        await stopped.wait()


if __name__ == "__main__":
    main()
