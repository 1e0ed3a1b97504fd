"""A forward pass as a list of stages, which a team runs in one native call.

A stage is a function `(arguments, layout, scratch, first, last)` that does items `first` to
`last`, in any order and on any thread. It starts once every earlier stage's items are finished.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import I8, I64
from tokenmill_worker.kernels.cpu.jit import callback, kernel
from tokenmill_worker.kernels.cpu.layout import Layout, Unit
from tokenmill_worker.kernels.cpu.team import Team, finish, first_unclaimed, try_claim, wait_for


@dataclass(frozen=True, slots=True)
class Stage:
    function: Callable[..., None]
    arguments: NamedTuple
    unit: Unit
    items_per_unit: int = 1
    even: bool = True
    """Whether items cost about the same, so that a thread may claim many at once."""


class Program:
    def __init__(self, stages: list[Stage], team: Team, scratch: npt.NDArray[np.float32]) -> None:
        """`scratch` has a row for each thread."""
        self._stages = stages  # they keep alive the arrays that `_table` has the addresses of
        self._team = team
        self._scratch = scratch
        self._records = [_record(stage.arguments) for stage in stages]
        self._table = np.array(
            [
                (
                    _compile(stage.function, type(stage.arguments)).address,
                    at.ctypes.data,
                    stage.even,
                )
                for stage, at in zip(stages, self._records, strict=True)
            ],
            np.int64,
        )
        self._units = np.array([stage.unit for stage in stages])
        self._items_per_unit = np.array([stage.items_per_unit for stage in stages])

    def run(self, layout: Layout, unit_counts: npt.NDArray[np.int64]) -> None:
        ends = (unit_counts[self._units] * self._items_per_unit).cumsum()
        self._team.run(_replay, int(ends[-1]), self._table, ends, _record(layout), self._scratch)


def _record(arguments: NamedTuple) -> npt.NDArray[np.int64]:
    """The fields as a stage reads them: eight bytes each, with addresses for arrays."""
    return np.array([_word(value) for value in arguments], np.int64)


def _word(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value


def _pointer_to(record: Any) -> Any:
    scalars = {int: types.int64, bool: types.int64, float: types.float64}
    hints = get_type_hints(record, include_extras=True).values()
    fields = [scalars.get(hint) or hint.__metadata__[0] for hint in hints]
    return types.CPointer(types.BaseTuple.from_types(fields, record))


@cache
def _compile(function: Callable[..., None], arguments: Any) -> Any:
    pointers = _pointer_to(arguments), _pointer_to(Layout), types.CPointer(types.float32)
    return callback(types.void(*pointers, types.int64, types.int64), function)


@kernel
def _replay(progress: Any, thread: int, table: Any, ends: Any, layout: Any, scratch: Any) -> None:
    """Items are numbered through all stages, and stage `s` ends before item `ends[s]`."""
    threads, stage = len(scratch), 0
    own_scratch = scratch.ctypes.data + thread * scratch.strides[0]
    while True:
        first = first_unclaimed(progress)
        if first >= ends[-1]:
            return
        while first >= ends[stage]:
            stage += 1
        start = ends[stage - 1] if stage else 0
        # Waiting comes before claiming: a thread that falls asleep here holds nobody up.
        wait_for(progress, start)
        # Long runs first, which stream well, and short ones last, which even out the finish.
        count = max(3 * (ends[stage] - first) // (4 * threads), 1) if table[stage, 2] else 1
        if try_claim(progress, first, count):
            function, arguments, item = table[stage, 0], table[stage, 1], first - start
            _call(function, arguments, layout.ctypes.data, own_scratch, item, item + count)
            finish(progress, count)


@intrinsic
def _call(
    typing: Any, function: Any, arguments: Any, layout: Any, scratch: Any, first: Any, last: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, pointer, pointer, I64, I64])
        pointers = [builder.inttoptr(address, pointer) for address in values[1:4]]
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [*pointers, *values[4:]])

    return types.void(*[types.int64] * 6), generate
