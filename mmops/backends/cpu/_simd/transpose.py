"""Transposing tiles of 16 by 16 in registers."""

from __future__ import annotations

from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
    emit_prefix_access,
    emit_shuffle,
    vector_of,
)
from mmops.backends.cpu._simd.matrix import MatrixEmitter


@intrinsic
def transpose_square(typer: Typer, target: Type, source: Type) -> Lowering:
    """Copy 16 rows and 16 columns of one `Matrix` into another, transposed."""

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        _emit_square(builder, *map(partial(MatrixEmitter, context, builder), signature.args, args))

    return types.none(target, source), generate


@intrinsic
def transpose_tile(typer: Typer, target: Type, source: Type, rows: Type, columns: Type) -> Lowering:
    """The same for at most 16 `rows` and `columns` of `source`. It takes longer to compile."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        matrices, sides = (
            list(map(partial(MatrixEmitter, context, builder), (target, source), args)),
            args[2:],
        )
        is_whole = builder.and_(*[builder.icmp_signed("==", each, each.type(LANES)) for each in sides])
        with builder.if_else(is_whole) as (whole, edge):
            with whole:
                _emit_square(builder, *matrices)
            with edge:
                _emit_edge(context, builder, *matrices, *sides)

    return types.none(target, source, types.intp, types.intp), generate


def _emit_square(builder: Builder, target: MatrixEmitter, source: MatrixEmitter) -> None:
    rows = [source.load(source.index(n)) for n in range(LANES)]
    for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that bit of the lane.
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        rows = [
            emit_shuffle(builder, high if n & bit else low, rows[n & ~bit], rows[n | bit])
            for n in range(LANES)
        ]
    for n, row in enumerate(rows):
        target.store(target.index(n), row)


def _emit_edge(
    context: Context,
    builder: Builder,
    target: MatrixEmitter,
    source: MatrixEmitter,
    rows: Value,
    columns: Value,
) -> None:
    """Move single numbers, through a square on the stack. An edge is mostly thin, and loops compile soon."""
    vector = context.get_value_type(vector_of(source.array_type))
    square = cgutils.alloca_once(builder, ir.ArrayType(vector, LANES))
    with cgutils.for_range(builder, rows) as row:
        values = emit_prefix_access(builder, columns, partial(source.load, source.index(row.index)))
        with cgutils.for_range(builder, columns) as column:
            line = builder.bitcast(cgutils.gep(builder, square, 0, column.index), vector.element.as_pointer())
            builder.store(builder.extract_element(values, column.index), builder.gep(line, [row.index]))
    with cgutils.for_range(builder, columns) as column:
        values = builder.load(cgutils.gep(builder, square, 0, column.index))
        emit_prefix_access(builder, rows, partial(target.store, target.index(column.index), values))
