"""Shorthand for writing LLVM IR."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def constant(kind: Any, value: float) -> Any:
    """A vector with `value` in every lane."""
    return ir.Constant(kind, [value] * kind.count)


def shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    """A vector made of the given lanes."""
    order = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(order))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(builder, single, [0] * lanes)


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Fused on every processor that can, and then always."""
    return call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def offset(builder: Any, pointer: Any, size: Any) -> Any:
    """The pointer that lies `size` bytes on."""
    distance = I64(size) if isinstance(size, int) else size
    return builder.gep(builder.bitcast(pointer, I8.as_pointer()), [distance])


def read(builder: Any, kind: Any, pointer: Any, size: Any = 0) -> Any:
    """Loads from `size` bytes past `pointer`, which need not be aligned."""
    return builder.load(builder.bitcast(offset(builder, pointer, size), kind.as_pointer()), align=1)


def write(builder: Any, value: Any, pointer: Any, size: Any = 0) -> None:
    target = builder.bitcast(offset(builder, pointer, size), value.type.as_pointer())
    builder.store(value, target, align=1)


def prefetch(builder: Any, pointer: Any) -> None:
    """Fetches a line into the L2 cache, which has more requests in flight than the L1 can.

    A bad address does no harm.
    """
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))
