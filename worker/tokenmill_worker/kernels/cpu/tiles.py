"""The one matrix product that all kernels use: a few rows times one panel, summed in registers.

A panel is `PANEL` columns of the right-hand matrix, stored input by input so that it is read as
one stream. A row of the panel is, by its storage:

    float32, float16   the columns in order
    bfloat16           column j and column j + LANES in one 32-bit word: a shift or a mask widens
    int8               two inputs at a time, side by side for each column; after `SPAN` inputs
                       come their scales, as a bfloat16 row

The left-hand rows and the sums are in tile order: see `place`. Against int8 the rows are int16.

Each sum belongs to one lane and takes its inputs in ascending order. No row's result can depend
on how many rows came with it, which is what makes the forward pass batch-invariant.
"""

import itertools
from typing import Any, Literal, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import (
    F32,
    I8,
    I16,
    I32,
    I64,
    broadcast,
    call,
    constant,
    multiply_add,
    offset,
    prefetch,
    read,
    shuffle,
    write,
)
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.processor import FORM
from tokenmill_worker.kernels.cpu.vectors import LANES

Storage: TypeAlias = Literal["float32", "float16", "bfloat16", "int8"]

TILE_ROWS = FORM.tile_rows
# Two vectors, so that each broadcast input feeds two multiply-adds.
PANEL = 2 * LANES
# Columns that lie together in tile order. As the KV block size and the int8 group too, it makes
# a block of keys whole panels, and gives a span one scale.
SPAN = 32
INT8_SPAN_BYTES = SPAN * PANEL + 2 * PANEL
# A core reads memory faster as a few streams than as one. Beyond four nothing is gained.
MOST_PANELS = 4
FULL_PACE = 256

_CACHE_LINE = 64
_UNROLL = 4
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)
_POINTER = I8.as_pointer()


@inline
def place(row: int, column: int) -> int:
    """Tile order is [column // SPAN, row, column % SPAN].

    A tile is then one stream, with rows at fixed offsets that cannot collide in the L1 cache.
    """
    return (column & -SPAN) * TILE_ROWS + row * SPAN + (column & (SPAN - 1))


@inline
def whole_spans(columns: int) -> int:
    return (columns + SPAN - 1) & -SPAN


@intrinsic(prefer_literal=True)
def multiply(
    typing: Any,
    storage: Any,
    sums: Any,
    left: Any,
    panel: Any,
    ahead: Any,
    rows: Any,
    depth: Any,
    resume: Any,
    panels: Any = 1,
    stride: Any = 0,
    pace: Any = FULL_PACE,
) -> Any:
    """sums[:rows, :PANEL] = left[:rows, :depth] @ panel[:depth], plus its old value if `resume`.

    Further panels lie `stride` bytes apart, and each gets the next `rows` rows of sums. `panels`
    is at most `MOST_PANELS`, and `rows * panels` at most `TILE_ROWS`. For every `FULL_PACE` bytes
    that are read from `panel`, `pace` are prefetched from `ahead`.
    """
    most_panels = 1 if panels == 1 else MOST_PANELS  # the default needs fewer loops compiled

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.bitcast(pointer, _POINTER) for pointer in arguments[1:5]]
        function = define_multiply(builder.module, storage.literal_value, most_panels)
        builder.call(function, [*pointers, *arguments[5:]])

    counts = types.int64, types.int64, types.boolean, *[types.int64] * 3
    return types.void(storage, sums, left, panel, ahead, *counts), generate


@intrinsic(prefer_literal=True)
def panel_weight(typing: Any, storage: Any, panel: Any, index: Any, column: Any) -> Any:
    """panel[index, column], as a float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, panel, index, column = arguments
        if storage.literal_value == "int8":
            return _int8_weight(builder, panel, index, column)
        row = offset(builder, panel, builder.mul(index, I64(_row_bytes(storage.literal_value))))
        return _pick(builder, _widen(builder, storage.literal_value, row), column)

    return types.float32(storage, panel, types.int64, types.int64), generate


class _Stream(NamedTuple):
    """A panel that a loop reads, with two vectors of sums for each row."""

    panel: Any
    ahead: Any
    pace: Any
    totals: list[Any]

    def prefetch(self, builder: Any, passed: Any, size: int) -> None:
        """Goes with reading `size` bytes of the panel, after `passed` others."""
        paced = builder.udiv(builder.mul(passed, self.pace), I64(FULL_PACE))
        for at in range(0, size, _CACHE_LINE):
            prefetch(builder, offset(builder, offset(builder, self.ahead, paced), at))


def define_multiply(module: Any, storage: Storage, most_panels: int = 1) -> Any:
    """One loop for each shape, since only a fixed number of sums stays in registers."""
    kind = ir.FunctionType(ir.VoidType(), [*[_POINTER] * 4, I64, I64, ir.IntType(1), *[I64] * 3])
    function = cgutils.get_or_insert_function(module, kind, f"multiply_{storage}_{most_panels}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        rows, panels = function.args[4], function.args[7]
        builder = ir.IRBuilder(function.append_basic_block())
        end = function.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(panels, I64(TILE_ROWS)), rows), end)
        for num_panels in range(1, most_panels + 1):
            for num_rows in range(1, TILE_ROWS // num_panels + 1):
                builder.position_at_end(function.append_basic_block())
                switch.add_case(I64(num_panels * TILE_ROWS + num_rows), builder.block)
                _emit_tile(builder, storage, num_rows, num_panels)
                builder.branch(end)
        ir.IRBuilder(end).ret_void()
    return function


def _emit_tile(builder: Any, storage: Storage, rows: int, panels: int) -> None:
    sums, left, panel, ahead, _, depth, resume, _, stride, pace = builder.function.args
    places = [4 * (row * SPAN + half * LANES) for row in range(rows * panels) for half in (0, 1)]
    totals = [
        cgutils.alloca_once_value(
            builder, builder.select(resume, read(builder, _FLOATS, sums, at), _FLOATS(None))
        )
        for at in places
    ]
    streams = []
    for index in range(panels):
        apart, own = builder.mul(stride, I64(index)), totals[2 * rows * index :][: 2 * rows]
        start, fetched = offset(builder, panel, apart), offset(builder, ahead, apart)
        streams.append(_Stream(start, fetched, pace, own))
    if storage == "int8":
        _emit_int8_loop(builder, streams, left, depth)
    else:
        _emit_float_loop(builder, storage, streams, left, depth)
    for total, at in zip(totals, places, strict=True):
        write(builder, builder.load(total), sums, at)


def _emit_float_loop(
    builder: Any, storage: Storage, streams: list[_Stream], left: Any, depth: Any
) -> None:
    """Takes `_UNROLL` inputs a turn, which share its addressing, and then any others singly."""
    size, whole = _row_bytes(storage), builder.and_(depth, I64(-_UNROLL))
    for start, stop, count in ((I64(0), whole, _UNROLL), (whole, depth, 1)):
        with cgutils.for_range_slice(builder, start, stop, I64(count)) as (index, _):
            passed = builder.mul(index, I64(size))
            span_start = builder.mul(builder.and_(index, I64(-SPAN)), I64(TILE_ROWS))
            column = builder.add(span_start, builder.and_(index, I64(SPAN - 1)))
            inputs = offset(builder, left, builder.mul(column, I64(4)))
            for stream in streams:
                stream.prefetch(builder, passed, count * size)
                panel = offset(builder, stream.panel, passed)
                for at in range(count):
                    weights = _widen(builder, storage, offset(builder, panel, at * size))
                    _emit_float_input(
                        builder, stream.totals, offset(builder, inputs, 4 * at), weights
                    )


def _emit_float_input(builder: Any, totals: list[Any], inputs: Any, weights: list[Any]) -> None:
    for row in range(len(totals) // 2):
        factor = broadcast(builder, read(builder, F32, inputs, 4 * row * SPAN), LANES)
        for weight, total in zip(weights, totals[2 * row :], strict=False):
            builder.store(multiply_add(builder, factor, weight, builder.load(total)), total)


def _emit_int8_loop(builder: Any, streams: list[_Stream], left: Any, depth: Any) -> None:
    """Sums each span exactly, in integers, and then scales it. 32 * 127 * 32767 fits in 31 bits."""
    dots = [[cgutils.alloca_once(builder, _WORDS) for _ in each.totals] for each in streams]
    spans = builder.udiv(builder.add(depth, I64(SPAN - 1)), I64(SPAN))
    with cgutils.for_range(builder, spans) as span:
        passed = builder.mul(span.index, I64(INT8_SPAN_BYTES))
        inputs = offset(builder, left, builder.mul(span.index, I64(2 * SPAN * TILE_ROWS)))
        for dot in itertools.chain(*dots):
            builder.store(_WORDS(None), dot)
        with cgutils.for_range_slice(builder, I64(0), I64(SPAN), I64(_UNROLL)) as (index, _):
            at = builder.add(passed, builder.mul(index, I64(PANEL)))
            pairs = offset(builder, inputs, builder.mul(index, I64(2)))
            for stream, own in zip(streams, dots, strict=True):
                stream.prefetch(builder, at, _UNROLL * PANEL)
                values = offset(builder, stream.panel, at)
                for more in range(0, _UNROLL, 2):
                    pair = offset(builder, pairs, 2 * more)
                    _emit_int8_pair(builder, own, pair, offset(builder, values, more * PANEL))
        at = builder.add(passed, I64(SPAN * PANEL))
        for stream, own in zip(streams, dots, strict=True):
            stream.prefetch(builder, at, 2 * PANEL)
            scales = _widen(builder, "bfloat16", offset(builder, stream.panel, at))
            for index, (dot, total) in enumerate(zip(own, stream.totals, strict=True)):
                exact = builder.sitofp(builder.load(dot), _FLOATS)
                scaled = multiply_add(builder, exact, scales[index % 2], builder.load(total))
                builder.store(scaled, total)


def _emit_int8_pair(builder: Any, dots: list[Any], inputs: Any, values: Any) -> None:
    narrow = ir.VectorType(I8, 2 * LANES)
    weights = [builder.sext(read(builder, narrow, values, at), _SHORTS) for at in (0, 2 * LANES)]
    for row in range(len(dots) // 2):
        pair = broadcast(builder, read(builder, I32, inputs, 2 * row * SPAN), LANES)
        for weight, dot in zip(weights, dots[2 * row :], strict=False):
            products = _dot_pairs(builder, builder.bitcast(pair, _SHORTS), weight)
            builder.store(builder.add(builder.load(dot), products), dot)


def _dot_pairs(builder: Any, left: Any, right: Any) -> Any:
    """left[2i] * right[2i] + left[2i + 1] * right[2i + 1], in 32 bits."""
    if FORM.name == "avx512":  # with VNNI, LLVM fuses this and the addition after it
        return call(builder, "llvm.x86.avx512.pmaddw.d.512", _WORDS, left, right)
    if FORM.name == "avx2":
        return call(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, left, right)
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    return builder.add(*(shuffle(builder, products, range(at, 2 * LANES, 2)) for at in (0, 1)))


def _widen(builder: Any, storage: Storage, row: Any) -> list[Any]:
    """A panel's row as two float32 vectors."""
    if storage == "bfloat16":
        words = read(builder, _WORDS, row)
        low = builder.shl(words, constant(_WORDS, 16))
        high = builder.and_(words, constant(_WORDS, -(1 << 16)))
        return [builder.bitcast(half, _FLOATS) for half in (low, high)]
    if storage == "float16":
        halves = ir.VectorType(ir.HalfType(), LANES)
        return [builder.fpext(read(builder, halves, row, at), _FLOATS) for at in (0, 2 * LANES)]
    return [read(builder, _FLOATS, row, at) for at in (0, 4 * LANES)]


def _int8_weight(builder: Any, panel: Any, index: Any, column: Any) -> Any:
    span = builder.mul(builder.udiv(index, I64(SPAN)), I64(INT8_SPAN_BYTES))
    values = offset(builder, panel, span)
    pair = builder.mul(builder.and_(index, I64(SPAN - 2)), I64(PANEL))
    within = builder.add(builder.mul(column, I64(2)), builder.and_(index, I64(1)))
    value = builder.sitofp(read(builder, I8, values, builder.add(pair, within)), F32)
    scales = _widen(builder, "bfloat16", offset(builder, values, SPAN * PANEL))
    return builder.fmul(value, _pick(builder, scales, column))


def _pick(builder: Any, halves: list[Any], column: Any) -> Any:
    half = builder.select(builder.icmp_signed("<", column, I64(LANES)), *halves)
    return builder.extract_element(half, builder.and_(column, I64(LANES - 1)))


def _row_bytes(storage: Storage) -> int:
    return PANEL * (4 if storage == "float32" else 2)
