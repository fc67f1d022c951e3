"""A matrix product that a kernel can call on tiles that are still in its core's cache.

Torch's own can be called only between kernels, and `mm` reaches half of an AMD processor's speed.
"""

from __future__ import annotations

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
    emit_splat,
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


def _vectors_for(array: Type) -> int:
    return max(VECTORS * 32 // array.dtype.bitwidth, 1)


@intrinsic
def _block_vectors(typer: Typer, array: Type) -> Lowering:
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, _vectors_for(array))


@intrinsic
def _microkernel(
    typer: Typer, c: Type, a: Type, b: Type, top: Type, left: Type, rows: Type, vectors: Type, depth: Type
) -> Lowering:
    """`add_product` for the block of `c` at `top, left`: at most ROWS rows, of 1 vector or a block's."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        c, a, b = (MatrixEmitter(context, builder, signature.args[at], args[at]) for at in range(3))
        top, left, rows, vectors, depth = args[3:]
        number, a_fields = rows.type, context.make_array(a.array_type)(context, builder, a.data)
        zero = ir.Constant(ir.VectorType(context.get_data_type(a.array_type.dtype), LANES), None)
        # Rows past the end repeat the first, so that they store what it stores.
        block_rows = [
            builder.select(builder.icmp_signed("<", number(row), rows), builder.add(top, number(row)), top)
            for row in range(ROWS)
        ]

        def broadcast_a(row: Value, k: Value) -> Value:
            at = a.index(row, k)
            if numba.config.BOUNDSCHECK:
                cgutils.do_boundscheck(context, builder, at, a_fields.nitems)
            return emit_splat(builder, builder.load(builder.gep(a_fields.data, [at])))

        def emit(width: int) -> None:
            block_columns = [builder.add(left, number(vector * LANES)) for vector in range(width)]
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in block_columns] for _ in block_rows]
            with cgutils.for_range(builder, depth) as k:
                b_row = [b.load(b.index(k.index, column)) for column in block_columns]
                for row, row_sums in zip(block_rows, sums, strict=True):
                    factor = broadcast_a(row, k.index)
                    for value, total in zip(b_row, row_sums, strict=True):
                        builder.store(emit_fma(builder, factor, value, builder.load(total)), total)
            for vector, column in enumerate(block_columns):
                targets = [c.index(row, column) for row in block_rows]
                before = [c.load(at) for at in targets]
                for at, value, row_sums in zip(targets, before, sums, strict=True):
                    c.store(at, builder.fadd(value, builder.load(row_sums[vector])))

        for width in sorted({1, _vectors_for(a.array_type)}):
            with builder.if_then(builder.icmp_signed("==", vectors, number(width))):
                emit(width)

    return types.none(c, a, b, *[types.intp] * 5), generate
