"""Transposing 16 vectors in registers. A place is where a matrix starts, and the distance between rows."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd.vectors import LANES, emit_first_lanes, emit_load, emit_store, pick, vector_of

_PAIR = types.UniTuple(types.intp, 2)


@intrinsic
def transpose_square(typing_context: Any, target: Any, to: Any, source: Any, of: Any) -> Any:
    """Copy 16 rows of 16, transposed, from the place `of` to the place `to`."""
    return types.none(target, _PAIR, source, _PAIR), _emit_square


@intrinsic
def transpose_tile(typing_context: Any, target: Any, to: Any, source: Any, of: Any, size: Any) -> Any:
    """The same for a `size` of at most 16 rows and 16 columns. It takes longer to compile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sides = cgutils.unpack_tuple(builder, args[4])
        is_whole = builder.and_(*[builder.icmp_signed("==", each, each.type(LANES)) for each in sides])
        with builder.if_else(is_whole) as (inner, edge):
            with inner:
                _emit_square(context, builder, signature, args)
            with edge:
                _emit_edge(context, builder, signature, args, *sides)

    return types.none(target, _PAIR, source, _PAIR, _PAIR), generate


def _start(builder: Any, place: Any, row: Any) -> Any:
    at, stride = cgutils.unpack_tuple(builder, place)
    return builder.add(at, builder.mul(stride, at.type(row) if isinstance(row, int) else row))


def _emit_square(context: Any, builder: Any, signature: Any, args: Any) -> None:
    target, _, source, *_ = signature.args
    rows = [emit_load(context, builder, source, args[2], _start(builder, args[3], n)) for n in range(LANES)]
    for n, row in enumerate(_transposed(builder, rows)):
        emit_store(context, builder, target, args[0], _start(builder, args[1], n), row)


def _emit_edge(context: Any, builder: Any, signature: Any, args: Any, rows: Any, columns: Any) -> None:
    """Move single numbers, through a square on the stack. An edge is mostly thin, and loops compile soon."""
    target, _, source, *_ = signature.args
    vector = context.get_value_type(vector_of(source))
    square = cgutils.alloca_once(builder, ir.ArrayType(vector, LANES))
    with cgutils.for_range(builder, rows) as row:
        load = partial(emit_load, context, builder, source, args[2], _start(builder, args[3], row.index))
        values = emit_first_lanes(builder, columns, load)
        with cgutils.for_range(builder, columns) as column:
            line = builder.bitcast(cgutils.gep(builder, square, 0, column.index), vector.element.as_pointer())
            builder.store(builder.extract_element(values, column.index), builder.gep(line, [row.index]))
    with cgutils.for_range(builder, columns) as column:
        at, line = _start(builder, args[1], column.index), cgutils.gep(builder, square, 0, column.index)
        store = partial(emit_store, context, builder, target, args[0], at, builder.load(line))
        emit_first_lanes(builder, rows, store)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that bit of the lane.
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        rows = [pick(builder, high if n & bit else low, rows[n & ~bit], rows[n | bit]) for n in range(LANES)]
    return rows
