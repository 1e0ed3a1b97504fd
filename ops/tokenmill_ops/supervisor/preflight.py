"""The quick checks that come before any download or process, and then the download."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from tokenmill.catalog import ModelCard, fetch_weights, open_model, pin_model, split_model
from tokenmill.errors import StartupError
from tokenmill.settings import SubmitterSettings
from tokenmill_worker.loading.refusals import check_has_weights, check_quantizable, check_runnable

logger = logging.getLogger(__name__)


def check_port(host: str, port: int) -> int:
    """The port, if it is free to listen on. For 0, one that is."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
        return int(probe.getsockname()[1])


def check_names(models: Sequence[str]) -> None:
    names = [split_model(model)[0] for model in models]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"two models are named {name!r}; tell them apart with NAME=SOURCE")


def check_overrides(settings: SubmitterSettings) -> set[str]:
    """Returns the names of the models that `--chat-template` is for."""
    if not (settings.chat_template or settings.reply_format):
        return set()
    from tokenmill_api.prompting import overrides  # slow to import

    overrides.find_reply_formats(settings.reply_format, settings.model)
    return set(overrides.read_chat_templates(settings.chat_template, settings.model))


def pin_models(models: Sequence[str]) -> list[str]:
    """Done once here, so that a worker that starts next week loads what the front end did."""
    with _no_progress_bars():
        return [pin_model(model) for model in models]


def read_model(
    model: str,
    *,
    max_model_len: int | None = None,
    is_built_in: bool = False,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> ModelCard:
    """Reads and checks everything but the weights."""
    with _no_progress_bars():  # these files are small
        card = open_model(model, max_model_len=max_model_len)
    if is_built_in:
        check_runnable(card, trust_remote_code=trust_remote_code)
        check_quantizable(card, quantize)
    return card


def download_weights(model: str) -> None:
    """Done once here, with progress bars, and not by each worker in a race."""
    name, source = split_model(model)
    if not Path(source).is_dir():
        logger.info("downloading the weights of %s, unless they are cached", source)
    check_has_weights(name, fetch_weights(model))


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()
