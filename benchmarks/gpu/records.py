"""Lets the engine run on a GPU host that has no msgspec, and no network to install it from.

Jobs and events are msgspec's structs, so that the store can encode them. The engine only makes and
reads them, and for that a dataclass does as well.
"""

import sys
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn


class Struct:
    def __init_subclass__(cls, frozen: bool = False, kw_only: bool = False, **_: object) -> None:
        """The other options say how to encode."""
        for name in cls.__annotations__:
            if (default := vars(cls).get(name)) in ({}, []):
                setattr(cls, name, field(default_factory=type(default)))
        dataclass(frozen=frozen, kw_only=kw_only)(cls)


class _Codec:
    def __init__(self, *_: object) -> None:
        pass

    def __class_getitem__(cls, _: object) -> Any:
        return cls

    def encode(self, _: object) -> NoReturn:
        raise ModuleNotFoundError("encoding or decoding a record needs msgspec")

    decode = encode


def stand_in_for_msgspec() -> None:
    """Call it before the records are imported. It leaves a real msgspec alone."""
    try:
        import msgspec  # noqa: F401
    except ImportError:
        module = sys.modules["msgspec"] = ModuleType("msgspec")
        vars(module).update(Struct=Struct, json=SimpleNamespace(Encoder=_Codec, Decoder=_Codec))
