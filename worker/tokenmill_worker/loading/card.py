"""Fetches a model for the built-in engine, and reads its card.

Run as a program, it does so for its parent, which imports torch in the meantime. The parent then
never holds the hub's client, the download's buffers or the parsed tokenizer.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, TYPE_CHECKING, Literal

from tokenmill.catalog import ModelCard, fetch_weights, open_model, pin_model
from tokenmill.errors import StartupError
from tokenmill.logs import configure_logging
from tokenmill_worker.loading.refusals import check_has_weights, check_quantizable, check_runnable

if TYPE_CHECKING:  # the child starts sooner without pydantic
    from tokenmill.settings import WorkerSettings

_CHILD_SETTINGS = {"model", "max_model_len", "trust_remote_code", "quantize"}


def fetch_card(
    model: str, max_model_len: int | None, check: Callable[[ModelCard], None] = lambda _: None
) -> ModelCard:
    """`check` may refuse the model before its weights are downloaded."""
    pinned = pin_model(model)
    card = open_model(pinned, max_model_len=max_model_len)
    check(card)
    check_has_weights(card.name, fetch_weights(pinned))
    return card


@contextmanager
def fetching_card(settings: "WorkerSettings") -> Iterator[Callable[[], ModelCard]]:
    """Starts the child, and gives a function that waits for its card or raises its refusal."""
    order = settings.model_dump_json(include=_CHILD_SETTINGS)
    command = [sys.executable, "-P", "-m", __name__, settings.log_level, settings.log_format, order]
    reader, writer = os.pipe()  # not its standard output, which libraries print to
    with os.fdopen(reader, "rb") as replies:
        with os.fdopen(writer, "wb"):
            child = subprocess.Popen(
                [*command, str(writer)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,  # it ends when this closes
                pass_fds=[writer],
                start_new_session=True,  # where it gets no Ctrl-C
            )
        with child:
            try:
                yield partial(_receive, child, replies, settings.model)
            finally:
                child.kill()


def _receive(child: "subprocess.Popen[bytes]", replies: IO[bytes], model: str) -> ModelCard:
    reply = replies.read()
    if status := child.wait():
        raise StartupError(f"the process that reads model {model!r} exited with status {status}")
    outcome: ModelCard | StartupError = pickle.loads(reply)
    if isinstance(outcome, StartupError):
        raise outcome
    return outcome


def _fetch_for_parent(
    model: str, max_model_len: int | None, trust_remote_code: bool, quantize: Literal["int8"] | None
) -> ModelCard | StartupError:
    def check(card: ModelCard) -> None:
        check_runnable(card, trust_remote_code=trust_remote_code)
        check_quantizable(card, quantize)

    try:
        card = fetch_card(model, max_model_len, check)
    except StartupError as error:
        return error
    card.tokenizer.compact()
    return card


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(log_level: str, log_format: str, order: str, writer: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    configure_logging(log_level, "json" if log_format == "json" else "text")
    with os.fdopen(int(writer), "wb") as replies:
        pickle.dump(_fetch_for_parent(**json.loads(order)), replies)


if __name__ == "__main__":
    _main(*sys.argv[1:])
