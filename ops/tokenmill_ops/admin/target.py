"""Which server a command calls, and with which key."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tokenmill.errors import StartupError
from tokenmill.logs import printable
from tokenmill_ops.admin.settings import DEFAULT_URL
from tokenmill_ops.admin_key import KEY_FILE, read_key, running_servers
from tokenmill_ops.front_end import without_v1


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    is_key_kept: bool = False
    """Whether the key is the data directory's."""
    why_no_key: str = ""


def find_target(url: str | None, api_key: str | None, data_dir: Path) -> Target:
    """A key that is given, even an empty one, is the only key."""
    if url and api_key is not None:
        return Target(url, api_key)
    data_dir = data_dir.expanduser()
    running = running_servers(data_dir)
    addresses = ", ".join(sorted(each.url for each in running))
    if url is None and len(running) > 1:
        raise StartupError(
            printable(f"several servers run with {data_dir}; choose one with --url: {addresses}")
        )
    server = next((each for each in running if url is None or _names(url, each.url)), None)
    if api_key is not None:
        return Target(server.url if server else DEFAULT_URL, api_key)
    if server and server.keeps_key:
        try:
            # The recorded spelling, because `localhost` is two addresses, and it holds one of them.
            return Target(server.url, read_key(data_dir), is_key_kept=True)
        except OSError as error:
            cause = f"cannot read the admin key in {data_dir / KEY_FILE}: {error.strerror}"
            raise StartupError(printable(cause)) from None
    if server:
        why = "this `serve` was given its admin keys, so pass one as --api-key"
    elif running:
        why = f"the one in {data_dir} is only for {addresses}"
    else:
        why = f"you have no `tokenmill serve` running with --data-dir {data_dir}"
    return Target(url or (server.url if server else DEFAULT_URL), why_no_key=why)


def _names(url: str, recorded: str) -> bool:
    asked, own = urlsplit(without_v1(url)), urlsplit(recorded)
    hosts = {own.hostname, "localhost"} if own.hostname in ("127.0.0.1", "::1") else {own.hostname}
    rest = (asked.scheme, asked.port or 80, asked.path, asked.query)
    return asked.hostname in hosts and rest == (own.scheme, own.port, "", "")
