"""Lists the names that the installed packages define, with their arguments, as one JSON object.

    python tools/public_names.py > tests/compat/names_<release>.json

It imports nothing else of this repository, so that an older release's Python can run it too.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from enum import EnumType
from importlib import import_module
from pathlib import Path
from typing import Any

PACKAGES = ("tokenmill", "tokenmill_api", "tokenmill_worker", "tokenmill_ops")

Description = list[str] | None
"""The parameters, if it can be called: `name`, `name=default`, `*`, `*args` or `**kwargs`."""


def describe(thing: Any) -> Description:
    # Numba and Triton wrap their functions.
    thing = getattr(thing, "py_func", None) or getattr(thing, "fn", None) or thing
    if not (
        inspect.isclass(thing)
        or inspect.isfunction(inspect.unwrap(thing))
        or inspect.ismethod(thing)
    ):
        return None
    if isinstance(thing, EnumType):  # its signature is Python's, and differs between versions
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception with no constructor of its own
        return None
    words: list[str] = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(each.kind.name, "")
        words.append(stars + each.name + _default(each))
    return words


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return ""
    is_plain = type(parameter.default) in (bool, int, float, str, type(None))
    return f"={parameter.default!r}" if is_plain else "=..."


def _defined_in(path: Path) -> Iterator[str]:
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name
            case ast.Assign(targets=[target]):
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))


def _members(kind: type) -> Iterator[str]:
    """Its own and those that it inherits within these packages."""
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in PACKAGES:
            yield from (name for name in vars(base) if name[0] != "_" and hasattr(kind, name))


def names_in(module_name: str, path: Path) -> Iterator[tuple[str, Description]]:
    module = import_module(module_name)
    for name in _defined_in(path):
        if name[0] != "_":
            yield name, describe(thing := getattr(module, name))
            if inspect.isclass(thing):
                yield from (
                    (f"{name}.{each}", describe(getattr(thing, each))) for each in _members(thing)
                )


def main() -> None:
    lines = []
    for package in PACKAGES:
        root = Path(inspect.getfile(import_module(package))).parent
        for path in sorted(root.rglob("*.py")):
            parts = path.relative_to(root.parent).with_suffix("").parts
            if parts[-1] != "__main__":
                module = ".".join(parts).removesuffix(".__init__")
                names = {f"{module}:{name}": found for name, found in names_in(module, path)}
                lines += [json.dumps({key: names[key]})[1:-1] for key in sorted(names)]
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    main()
