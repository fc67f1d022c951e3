"""A matrix product that a kernel can call on tiles that are still in its core's cache.

Torch's own can be called only between kernels, and `mm` reaches half of an AMD processor's speed.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._simd import vectors as simd
from mmops.backends.cpu._simd.vectors import LANES

# The sums that stay in registers: ROWS rows of VECTORS vectors.
ROWS = 6
VECTORS = 4 if HAS_WIDE_REGISTERS else 1


@intrinsic
def _add_block(
    typing_context: Any,
    c: Any,
    c_place: Any,
    a: Any,
    a_place: Any,
    b: Any,
    b_place: Any,
    size: Any,
) -> Any:
    """`add_product` for at most ROWS rows, and a width that is counted in vectors: a block's, or 1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (c_at, c_row), (a_at, a_row, a_step), (b_at, b_row), (rows, vectors, depth) = (
            cgutils.unpack_tuple(builder, args[at]) for at in (1, 3, 5, 6)
        )
        number, factors = rows.type, context.make_array(a)(context, builder, args[2])
        vector = ir.VectorType(context.get_data_type(a.dtype), LANES)
        # Rows past the end repeat the first, so that they store what it stores.
        row_numbers = [
            builder.select(builder.icmp_signed("<", number(row), rows), number(row), number(0))
            for row in range(ROWS)
        ]

        def place(at: Any, stride: Any, row: Any, column: int = 0) -> Any:
            return builder.add(builder.add(at, builder.mul(stride, row)), number(column * LANES))

        def factor(row: Any, k: Any) -> Any:
            at = place(place(a_at, a_row, row), a_step, k)
            if numba.config.BOUNDSCHECK:
                cgutils.do_boundscheck(context, builder, at, factors.nitems)
            return simd.repeat(builder, builder.load(builder.gep(factors.data, [at])))

        def emit(width: int) -> None:
            zero = ir.Constant(vector, None)
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in range(ROWS)]
            with cgutils.for_range(builder, depth) as loop:
                right = [
                    simd.emit_load(context, builder, b, args[4], place(b_at, b_row, loop.index, column))
                    for column in range(width)
                ]
                for row, row_sums in zip(row_numbers, sums, strict=True):
                    left = factor(row, loop.index)
                    for value, total in zip(right, row_sums, strict=True):
                        builder.store(simd.emit_fma(builder, left, value, builder.load(total)), total)
            for column in range(width):
                places = [place(c_at, c_row, row, column) for row in row_numbers]
                before = [simd.emit_load(context, builder, c, args[0], at) for at in places]
                for at, value, row_sums in zip(places, before, sums, strict=True):
                    after = builder.fadd(value, builder.load(row_sums[column]))
                    simd.emit_store(context, builder, c, args[0], at, after)

        for width in sorted({1, _vectors_for(a)}):
            with builder.if_then(builder.icmp_signed("==", vectors, number(width))):
                emit(width)

    pair, triple = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)
    return types.none(c, pair, a, triple, b, pair, triple), generate


def _vectors_for(array: Any) -> int:
    return max(VECTORS * 32 // array.dtype.bitwidth, 1)


@intrinsic
def _block_vectors(typing_context: Any, array: Any) -> Any:
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, _vectors_for(array))


@step
def add_product(c: Array, c_place: Any, a: Array, a_place: Any, b: Array, b_place: Any, size: Any) -> None:
    """Add `a @ b` to `c`, all flat arrays of one wide dtype. `size` is the rows, the width and the depth.

    A place is the index of a matrix's first element and the distance between its rows. That of `a` also has
    the distance between its columns. Rows of `b` and `c` must have room for a whole number of vectors.
    """
    rows, width, depth = size
    column = 0
    while column < width:
        vectors = _block_vectors(a) if width - column > (_block_vectors(a) - 1) * LANES else 1
        for row in range(0, rows, ROWS):
            _add_block(
                c,
                (c_place[0] + row * c_place[1] + column, c_place[1]),
                a,
                (a_place[0] + row * a_place[1], a_place[1], a_place[2]),
                b,
                (b_place[0] + column, b_place[1]),
                (rows - row, vectors, depth),
            )
        column += vectors * LANES
