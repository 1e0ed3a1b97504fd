"""Stages that norm rows, or bring them into tile order as a matrix product's left-hand side."""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import I16, I32, I64, write
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import count_rows, first_row, tile_of
from tokenmill_worker.kernels.cpu.memory import Floats, advance
from tokenmill_worker.kernels.cpu.tiles import TILE_ROWS, place, whole_spans
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    absolute,
    fma,
    largest,
    load_some,
    maximum,
    splat,
    store,
    store_some,
    total,
    vector,
)


class OperandArguments(NamedTuple):
    source: Floats  # [rows, width]
    width: int
    tiles: Floats  # [rows / TILE_ROWS, TILE_ROWS * whole_spans(width)], half used by int16
    int16: bool
    scales: Floats  # [rows]: what each row's int16 values are multiples of
    selected: bool = False  # whether the rows are the logit rows, or all tokens


class NormArguments(NamedTuple):
    source: Floats
    width: int
    tiles: Floats
    int16: bool
    scales: Floats
    residual: Floats  # [rows, width]: receives the sum
    has_residual: bool
    weight: Floats  # [width]
    epsilon: float
    selected: bool = False


class UpdateNormArguments(NamedTuple):
    rows: Floats  # [rows, width], changed in place
    width: int
    weight: Floats  # [width]
    epsilon: float


def arrange(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a row."""
    given = arguments[0]
    for row in range(first, last):
        _write_operand(given, layout, row, advance(given.source, row * given.width))


def add_norm(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a row."""
    given = arguments[0]
    width = given.width
    for row in range(first, last):
        update, residual = advance(given.source, row * width), advance(given.residual, row * width)
        for at in range(0, width, LANES):
            value = load_some(update, at, width - at, 0.0)
            if given.has_residual:
                value += load_some(residual, at, width - at, 0.0)
            store_some(residual, at, width - at, value)
        rms_norm(residual, scratch, given.weight, width, given.epsilon)
        _write_operand(given, layout, row, scratch)


def norm_update(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a row."""
    given = arguments[0]
    for row in range(first, last):
        update = advance(given.rows, row * given.width)
        rms_norm(update, update, given.weight, given.width, given.epsilon)


@inline
def rms_norm(source: Any, target: Any, weight: Any, width: int, epsilon: float) -> None:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        value = load_some(source, at, width - at, 0.0)
        squares = fma(value, value, squares)
    scale = splat(1.0 / math.sqrt(total(squares) / width + epsilon))
    for at in range(0, width, LANES):
        value = load_some(source, at, width - at, 0.0) * scale
        store_some(target, at, width - at, value * load_some(weight, at, width - at, 0.0))


@inline
def _write_operand(given: Any, layout: Any, row: int, source: Any) -> None:
    width, rows = given.width, count_rows(layout, given.selected)
    index = tile_of(row, rows)
    within = row - first_row(index, rows)
    tile = advance(given.tiles, index * TILE_ROWS * whole_spans(width))
    if not given.int16:
        for at in range(0, width, LANES):
            store(tile, place(within, at), load_some(source, at, width - at, 0.0))
        return
    peaks, poison = splat(1e-30), splat(0.0)
    for at in range(0, width, LANES):
        value = load_some(source, at, width - at, 0.0)
        peaks = maximum(peaks, absolute(value))
        poison += value * splat(0.0)
    # Integers cannot hold a NaN or an infinity, so the scale carries it on.
    given.scales[row] = largest(peaks) / 32767 + total(poison)
    inverse = splat(32767 / largest(peaks))
    for at in range(0, width, LANES):
        # Adding 1.5 * 2**23 leaves the nearest integer in the lowest bits.
        rounded = fma(load_some(source, at, width - at, 0.0), inverse, splat(1.5 * 2**23))
        _store_low_halves(tile, place(within, at), rounded)


@intrinsic
def _store_low_halves(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Writes the lowest 16 bits of each lane. `index` counts those."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = builder.bitcast(arguments[2], ir.VectorType(I32, LANES))
        halves = builder.trunc(words, ir.VectorType(I16, LANES))
        write(builder, halves, arguments[0], builder.mul(arguments[1], I64(2)))

    return types.void(pointer, types.int64, vector), generate
