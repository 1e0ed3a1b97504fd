"""The small file beside the output that lets a second run find the first one's batch."""

import secrets
from pathlib import Path

import msgspec

from tokenmill.errors import StartupError
from tokenmill_ops.batch.paths import replacing


class Bookmark(msgspec.Struct, kw_only=True):
    version: int = 1
    digest: str
    """The uploaded file's, a space, and the endpoint."""
    caller: str | None = None
    """A batch that another caller cannot see may be running all the same."""
    key: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    """Saved before anything is sent, so that even a run that saw no reply can be resumed."""
    file_id: str | None = None
    batch_id: str | None = None
    is_fresh: bool = False
    """Made under --fresh, so the same command again reattaches and does not start over."""

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(msgspec.json.encode(self))


def load_bookmark(path: Path) -> Bookmark | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Bookmark)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise StartupError(f"{path} is in the way: move it, or choose another output") from None
