"""Vector operations that only the sampler needs."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import I32, I64, call, constant
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.vectors import LANES, fma, maximum, splat, vector


@intrinsic
def lanes_at_least(typing: Any, left: Any, right: Any) -> Any:
    """One bit for each lane, set where `left >= right`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(LANES))
        return builder.zext(bits, I64)

    return types.int64(vector, vector), generate


@intrinsic
def where_bits(typing: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes whose bit is set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lowest = builder.trunc(arguments[0], ir.IntType(LANES))
        flags = builder.bitcast(lowest, ir.VectorType(ir.IntType(1), LANES))
        return builder.select(flags, *arguments[1:])

    return vector(types.int64, vector, vector), generate


@intrinsic
def integer_total(typing: Any, value: Any) -> Any:
    """The exact sum of lanes that hold whole numbers below 2**24."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = builder.fptosi(arguments[0], ir.VectorType(I32, LANES))
        name = f"llvm.vector.reduce.add.v{LANES}i32"
        return builder.sext(call(builder, name, I32, integers), I64)

    return types.int64(vector), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Its position."""
    signature = types.int64(types.int64)
    return signature, lambda _, builder, __, values: builder.cttz(*values, ir.IntType(1)(0))


@intrinsic
def _as_exponent(typing: Any, biased: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = ir.VectorType(I32, LANES)
        bits = builder.shl(builder.bitcast(arguments[0], integers), constant(integers, 23))
        return builder.bitcast(bits, arguments[0].type)

    return vector(vector), generate


@inline
def add_exp(sums: Any, power: Any) -> Any:
    """`sums + exp(power)` for a power of at most 0, in two thirds of the general form's steps.

    The error grows with the power's size, from 2e-7, so it is least in the terms that matter.
    """
    log2e, shift = splat(1.4426950408889634), splat(1.5 * 2**23 + 127)
    power = maximum(splat(-80.0), power)
    biased = fma(power, log2e, shift)  # the nearest power of two, in the lowest bits
    rest = fma(power, log2e, shift - biased)
    # The minimax polynomial for 2**x on [-0.5, 0.5] that is exact at 0.
    series = fma(rest, splat(1.326472737e-03), splat(9.671512967e-03))
    series = fma(rest, series, splat(5.550733746e-02))
    series = fma(rest, series, splat(2.402224208e-01))
    series = fma(rest, series, splat(6.931469776e-01))
    return fma(fma(rest, series, splat(1.0)), _as_exponent(biased), sums)
