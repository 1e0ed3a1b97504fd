"""The quick checks that come before any download or process, and then the download."""

import os
import socket
from collections.abc import Sequence

from tokenmill.broker.store import Store
from tokenmill.catalog import open_model, split_model
from tokenmill.errors import StartupError


def check_port(host: str, port: int) -> int:
    """The port, if it is free to listen on. For 0, one that is."""
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as listener:
            return int(listener.getsockname()[1])
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host!r}: it is not a known address") from error
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise StartupError(f"cannot listen on {host} port {port}: {cause}") from error


async def check_store(url: str) -> None:
    async with Store(url) as store:
        await store.check()


def check_names(models: Sequence[str]) -> None:
    names = [split_model(model)[0] for model in models]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"two models are named {name!r}; tell them apart with NAME=SOURCE")


def check_model(model: str) -> bool:
    """Reads everything but the weights. Returns whether the model has a chat template."""
    return bool(open_model(model).tokenizer_config.get("chat_template"))


def download_weights(model: str) -> None:
    """Done once here, with progress bars, and not by each worker in a race."""
    open_model(model, weights=True)
