"""Reads the Lua scripts."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tokenmill.compat import OLD_SCRIPTS

_BROKER = "tokenmill.broker"


@dataclass(frozen=True, slots=True)
class Script:
    source: str
    digest: str


@cache
def load_script(name: str, package: str = _BROKER) -> Script:
    """A file of the package's lua/, with each `-- include <name>` line replaced by that file.

    A script that its package lacks is taken from the broker's own folder.
    """
    package = OLD_SCRIPTS.get(name, package) if package == _BROKER else package
    path = files(package) / "lua" / f"{name}.lua"
    if package != _BROKER and not path.is_file():
        return load_script(name)
    source = "\n".join(
        load_script(line.split()[-1], package).source if line.startswith("-- include ") else line
        for line in path.read_text().splitlines()
    )
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())
