"""The import hook that keeps a released name importable from where it used to be.

Each package has one table of them, in its `compat`, with entries of two kinds:

    "wire": "http.streaming"                           a module that has moved
    "app:open_models": "prompting.served:open_models"  one name, whose old module may remain

A place that starts with `tokenmill` is absolute. The others are within the package. Nothing is
imported until an old name is used.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


def serve_old_names(package: str, table: Mapping[str, str]) -> None:
    """Called by the package's `__init__`, before any of its modules is imported."""
    places: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for old, new in table.items():
        module, _, name = f"{package}.{old}".partition(":")
        places[module][name] = new if new.startswith("tokenmill") else f"{package}.{new}"
        while not name and module != package:  # a module was also an attribute of its package
            parent, _, child = module.rpartition(".")
            places[parent][child], module = f"{module}:", parent
    _answer_for(places[package], sys.modules[package])
    sys.meta_path.insert(0, _Finder(places))


def old_method(place: str) -> Any:
    """For a class that has lost a released method. `place` is `module:Class.method`."""
    return lambda *arguments, **keywords: resolve_name(place)(*arguments, **keywords)


class _Finder(MetaPathFinder):
    def __init__(self, places: Mapping[str, Mapping[str, str]]) -> None:
        self._places = places
        """For each old module, where each name is now. The empty name is the module itself."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (places := self._places.get(name)) is None:
            return None
        if "" in places:
            return ModuleSpec(name, _MovedLoader(places))
        if (spec := PathFinder.find_spec(name, path)) and spec.loader:
            spec.loader = _RemainingLoader(spec, spec.loader, places)
        return spec


class _RemainingLoader(Loader):
    """Loads a module as usual, and has it answer for the names that have left it."""

    def __init__(self, spec: ModuleSpec, usual: Loader, places: Mapping[str, str]) -> None:
        self._spec = spec
        self._usual = usual
        self._places = places

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._usual
        self._usual.exec_module(module)
        _answer_for(self._places, module)


def _answer_for(places: Mapping[str, str], module: ModuleType) -> None:
    def find(name: str) -> Any:
        if name == "__all__":  # which imports no modules
            return _public([*vars(module), *(each for each in places if places[each][-1] != ":")])
        if name not in places:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return resolve_name(places[name])

    vars(module)["__getattr__"] = find


class _MovedLoader(Loader):
    """Makes a module that passes everything on to its successor, patches included."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._places = places

    def exec_module(self, module: ModuleType) -> None:
        successor = import_module(self._places[""])
        places = {name: place for name, place in self._places.items() if name}

        def home(name: str) -> tuple[ModuleType, str]:
            module_name, _, new_name = places.get(name, "").partition(":")
            return (import_module(module_name), new_name) if name in places else (successor, name)

        class Moved(ModuleType):
            def __getattr__(self, name: str) -> Any:
                return _public(dir(self)) if name == "__all__" else getattr(*home(name))

            def __setattr__(self, name: str, value: Any) -> None:
                if name.startswith("__"):  # the import system's own, at a reload
                    super().__setattr__(name, value)
                else:
                    setattr(*home(name), value)

            def __delattr__(self, name: str) -> None:
                delattr(*home(name))

            def __dir__(self) -> list[str]:
                return [*{*dir(successor), *places}]

            @property
            def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
                """pytest undoes a patch by deleting a name that it did not find here."""
                return {name: getattr(*home(name)) for name in dir(self)}

        module.__class__ = Moved


def _public(names: Sequence[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]
