"""The small file beside the output that lets a second run find the first one's batch."""

import secrets
from pathlib import Path

import msgspec

from tokenmill.errors import StartupError


class Bookmark(msgspec.Struct, kw_only=True):
    version: int = 1
    digest: str
    """Of the input and the endpoint."""
    caller: str | None = None
    """A batch that another caller cannot see may be running all the same."""
    key: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))
    """Saved before anything is sent, so that even a run that saw no reply can be resumed."""
    file_id: str | None = None
    batch_id: str | None = None

    def save(self, path: Path) -> None:
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(path)


def load_bookmark(path: Path) -> Bookmark | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Bookmark)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise StartupError(f"{path} is in the way: move it, or choose another output") from None
