"""A matrix product that a kernel can call on tiles that are still in its core's cache.

Torch's own can be called only between kernels, and `mm` reaches half of an AMD processor's speed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._simd.access import prefetch
from mmops.backends.cpu._simd.codegen import (
    LANES,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)
from mmops.backends.cpu._simd.matrix import Matrix, MatrixEmitter

# The microkernel's block of sums, which stays in registers: ROWS rows of VECTORS vectors of float32.
ROWS = 6
VECTORS = 4 if HAS_WIDE_REGISTERS else 1


@step
def add_product(c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int) -> None:
    """Add `a @ b` to `c`, where `a` is `(rows, depth)` and `b` is `(depth, columns)`.

    All are float32, or all float64. The rows of `b` and `c` must be padded to whole vectors: the padding is
    read and written.
    """
    column, widest = 0, _block_vectors(a.data)
    while column < columns:
        vectors = widest if columns - column > (widest - 1) * LANES else 1
        for row in range(0, rows, ROWS):
            _microkernel(c, a, b, row, column, rows - row, vectors, depth)
        column += vectors * LANES


@step
def add_product_by_rows(c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int) -> None:
    """`add_product` for an `a` that is not in the cache: it is read once, and fetched a block ahead."""
    widest = _block_vectors(a.data)
    for row in range(0, rows, ROWS):
        column, ahead = 0, row + ROWS
        while column < columns:
            if ahead < min(row + 2 * ROWS, rows):  # A row at a time, so that products hide the wait.
                for k in range(0, depth, LANES):
                    prefetch(a.data, a.start + ahead * a.row_stride + k)
            vectors = widest if columns - column > (widest - 1) * LANES else 1
            _microkernel(c, a, b, row, column, rows - row, vectors, depth)
            column, ahead = column + vectors * LANES, ahead + 1


def widest_block(bits: int) -> int:
    """Return how many vectors of such floats a row of the block can have."""
    return max(VECTORS * 32 // bits, 1)


@intrinsic
def _block_vectors(typer: Typer, array: Type) -> Lowering:
    widest = widest_block(array.dtype.bitwidth)
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, widest)


@intrinsic
def _microkernel(
    typer: Typer, c: Type, a: Type, b: Type, top: Type, left: Type, rows: Type, vectors: Type, depth: Type
) -> Lowering:
    """`add_product` for the block of `c` at `top, left`: at most ROWS rows, of 1 vector or a block's."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        c, a, b = (MatrixEmitter(context, builder, signature.args[at], args[at]) for at in range(3))
        top, left, rows, vectors, depth = args[3:]
        number = rows.type
        # Rows past the end repeat the first, so that they store what it stores.
        block_rows = [
            builder.select(builder.icmp_signed("<", number(row), rows), builder.add(top, number(row)), top)
            for row in range(ROWS)
        ]
        block = Operands(
            a.array_type,
            c.data,
            [c.index(row, left) for row in block_rows],
            a.data,
            [*map(a.index, block_rows)],
            b.data,
        )
        for width in sorted({1, widest_block(a.array_type.dtype.bitwidth)}):
            with builder.if_then(builder.icmp_signed("==", vectors, number(width))):
                emit_block(context, builder, block, width, depth, lambda k: (k, b.index(k, left)))

    return types.none(c, a, b, *[types.intp] * 5), generate


class Operands(NamedTuple):
    """Three flat arrays of one type, and where each row of a block starts in `c` and in `a`."""

    array_type: Type
    c: Value
    c_rows: Values
    a: Value
    a_rows: Values
    b: Value


def emit_block(
    context: Context,
    builder: Builder,
    block: Operands,
    vectors: int,
    steps: Value,
    walk: Callable[[Value], Values],
) -> None:
    """Emit a sum of `steps` outer products, and add it to rows of `c` that are so many `vectors` long.

    `walk(step)` gives how far along the rows of `a` the factors are, and where the vectors start in `b`.
    All rows of `c` are loaded before any is stored, so one that is repeated is added to once.
    """
    kind = block.array_type
    factors = context.make_array(kind)(context, builder, block.a)
    zero = ir.Constant(ir.VectorType(context.get_data_type(kind.dtype), LANES), None)
    columns = [steps.type(vector * LANES) for vector in range(vectors)]
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in block.a_rows]
    with cgutils.for_range(builder, steps) as loop:
        along, start = walk(loop.index)
        b_row = [emit_load(context, builder, kind, block.b, builder.add(start, each)) for each in columns]
        for row, row_sums in zip(block.a_rows, sums, strict=True):
            at = builder.add(row, along)
            if numba.config.BOUNDSCHECK:
                cgutils.do_boundscheck(context, builder, at, factors.nitems)
            factor = emit_splat(builder, builder.load(builder.gep(factors.data, [at])))
            for value, total in zip(b_row, row_sums, strict=True):
                builder.store(emit_fma(builder, factor, value, builder.load(total)), total)
    for vector, column in enumerate(columns):
        targets = [builder.add(row, column) for row in block.c_rows]
        before = [emit_load(context, builder, kind, block.c, at) for at in targets]
        for at, value, row_sums in zip(targets, before, sums, strict=True):
            emit_store(
                context, builder, kind, block.c, at, builder.fadd(value, builder.load(row_sums[vector]))
            )
