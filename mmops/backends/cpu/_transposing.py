"""Transposing 16 vectors in registers. A place is where a matrix starts, and the distance between rows."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd import LANES, emit_first_lanes, emit_load, emit_store, pick, vector_of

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
    """Go through a square on the stack, so that loops need touch only the rows that there are."""
    target, _, source, *_ = signature.args
    vectors = ir.ArrayType(context.get_value_type(vector_of(source)), LANES)
    square = cgutils.alloca_once(builder, vectors)
    with cgutils.for_range(builder, rows) as loop:
        load = partial(emit_load, context, builder, source, args[2], _start(builder, args[3], loop.index))
        builder.store(emit_first_lanes(builder, columns, load), cgutils.gep(builder, square, 0, loop.index))
    lines = [cgutils.gep(builder, square, 0, n) for n in range(LANES)]
    for line, row in zip(lines, _transposed(builder, [builder.load(each) for each in lines]), strict=True):
        builder.store(row, line)
    with cgutils.for_range(builder, columns) as loop:
        at, row = (
            _start(builder, args[1], loop.index),
            builder.load(cgutils.gep(builder, square, 0, loop.index)),
        )
        emit_first_lanes(builder, rows, partial(emit_store, context, builder, target, args[0], at, row))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that bit of the lane.
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        rows = [pick(builder, high if n & bit else low, rows[n & ~bit], rows[n | bit]) for n in range(LANES)]
    return rows
