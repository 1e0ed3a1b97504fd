"""Vectors of `LANES` floats as values in Numba kernels, with `+ - * /` lane by lane.

Lanes never mix, except in `total` and `largest`, which combine them in a fixed order. So a
result depends on nothing but its inputs. `memory` is a float32 pointer or a C-contiguous float32
array of any shape, and `index` counts floats from its start. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from tokenmill_worker.kernels.cpu.emit import (
    F32,
    I32,
    broadcast,
    call,
    constant,
    multiply_add,
    read,
    shuffle,
    write,
)
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.processor import FORM

LANES = FORM.lanes
_FLOATS = ir.VectorType(F32, LANES)
_INTEGERS = ir.VectorType(I32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


vector = VectorType()


def _address(context: Any, builder: Any, kind: Any, memory: Any, index: Any) -> Any:
    if isinstance(kind, types.Array):
        memory = context.make_array(kind)(context, builder, memory).data
    return builder.gep(memory, [index])


def _holds_floats(memory: Any) -> bool:
    return bool(memory.dtype == types.float32 and getattr(memory, "layout", "C") == "C")


@intrinsic
def load(typing: Any, memory: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return read(builder, _FLOATS, _address(context, builder, memory, *arguments))

    return (vector(memory, types.int64), generate) if _holds_floats(memory) else None


@intrinsic
def store(typing: Any, memory: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        write(builder, arguments[2], _address(context, builder, memory, *arguments[:2]))

    return (types.void(memory, types.int64, vector), generate) if _holds_floats(memory) else None


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """`scalar` in every lane."""
    signature = vector(types.float32)
    return signature, lambda _, builder, __, values: broadcast(builder, values[0], LANES)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """0, 1, 2 and so on."""
    return vector(), lambda *_: _FLOATS([float(number) for number in range(LANES)])


@intrinsic
def lane(typing: Any, value: Any, index: Any) -> Any:
    signature = types.float32(vector, types.int64)
    return signature, lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def with_lane(typing: Any, value: Any, scalar: Any, index: Any) -> Any:
    signature = vector(vector, types.float32, types.int64)
    return signature, lambda _, builder, __, values: builder.insert_element(*values)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    signature = vector(vector, vector, vector)
    return signature, lambda _, builder, __, values: multiply_add(builder, *values)


@intrinsic
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `left < right`, which no NaN is."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return vector(vector, vector, vector, vector), generate


@intrinsic
def _power_of_two(typing: Any, biased: Any) -> Any:
    """Moves the integer in the lowest bits into the exponent."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.shl(builder.bitcast(arguments[0], _INTEGERS), constant(_INTEGERS, 23))
        return builder.bitcast(bits, _FLOATS)

    return vector(vector), generate


@intrinsic
def absolute(typing: Any, value: Any) -> Any:
    name = f"llvm.fabs.v{LANES}f32"
    return vector(vector), lambda _, builder, __, values: call(builder, name, _FLOATS, *values)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        signature = vector(vector, vector)
        return signature, lambda _, builder, __, values: getattr(builder, instruction)(*values)

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # must match the lambda's signature
        return (lambda left, right: apply(left, right)) if left == right == vector else None


for _name in ("add", "sub", "mul", "truediv"):
    _define_operator(getattr(operator, _name), "f" + _name[-3:])
    _define_operator(getattr(operator, "i" + _name), "f" + _name[-3:])


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        while half := value.type.count // 2:
            low, high = (shuffle(builder, value, range(at, at + half)) for at in (0, half))
            value = combine(builder, low, high)
        return builder.extract_element(value, I32(0))

    return intrinsic(lambda typing, value: (types.float32(vector), generate))


total = _define_reduction(lambda builder, low, high: builder.fadd(low, high))
largest = _define_reduction(
    lambda builder, low, high: builder.select(builder.fcmp_ordered("<", low, high), high, low)
)


@inline
def maximum(best: Any, other: Any) -> Any:
    """Keeps `best` where either is NaN."""
    return where_less(best, other, other, best)


@inline
def load_some(memory: Any, index: int, count: int, fill: float) -> Any:
    """Reads at most `count` floats, and puts `fill` in any lanes left."""
    if count >= LANES:
        return load(memory, index)
    value = splat(fill)
    for at in range(count):
        value = with_lane(value, _load_one(memory, index + at), at)
    return value


@inline
def store_some(memory: Any, index: int, count: int, value: Any) -> None:
    """Writes at most `count` floats."""
    if count >= LANES:
        store(memory, index, value)
    else:
        for at in range(count):
            _store_one(memory, index + at, lane(value, at))


@intrinsic
def _load_one(typing: Any, memory: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, memory, *arguments))

    return types.float32(memory, types.int64), generate


@intrinsic
def _store_one(typing: Any, memory: Any, index: Any, scalar: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, memory, *arguments[:2]))

    return types.void(memory, types.int64, types.float32), generate


@inline
def exp(power: Any) -> Any:
    """Good to 2e-7 of the result. It is 0 below -87, stops growing at 88, and keeps NaN."""
    floor, ceiling = splat(-87.0), splat(88.0)
    clamped = where_less(ceiling, power, ceiling, maximum(power, floor))
    # exp(x) = 2**n * exp(x - n ln 2). Adding 1.5 * 2**23 rounds n into the lowest bits, and 127
    # is the exponent's bias. ln 2 comes in two parts, the first of which n multiplies exactly.
    shift = splat(1.5 * 2**23 + 127)
    biased = fma(clamped, splat(1.4426950408889634), shift)
    twos = biased - shift
    rest = fma(twos, splat(2.12194440e-4), fma(twos, splat(-0.693359375), clamped))
    series = fma(rest, splat(1.9875691500e-4), splat(1.3981999507e-3))  # Cephes' coefficients
    series = fma(rest, series, splat(8.3334519073e-3))
    series = fma(rest, series, splat(4.1665795894e-2))
    series = fma(rest, series, splat(1.6666665459e-1))
    series = fma(rest, series, splat(0.5))
    series = fma(rest, fma(rest, series, splat(1.0)), splat(1.0))
    return where_less(power, floor, splat(0.0), series * _power_of_two(biased))
