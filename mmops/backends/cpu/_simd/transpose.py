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
    """Shuffle only within quads of lanes, which is quickest. Loads put the quads in their places."""

    def quads(first_row: int, column: int) -> Value:
        rows = [source.load(source.index(row)) for row in range(first_row, LANES, 4)]
        parts = [emit_shuffle(builder, range(column, column + 4), row) for row in rows]
        halves = [emit_shuffle(builder, range(8), *pair) for pair in (parts[:2], parts[2:])]
        return emit_shuffle(builder, range(LANES), *halves)

    def mix(picks: tuple[int, ...], one: Value, other: Value) -> Value:
        return emit_shuffle(
            builder, [quad + pick for quad in range(0, LANES, 4) for pick in picks], one, other
        )

    for column in range(0, LANES, 4):
        a, b, c, d = (quads(row, column) for row in range(4))
        for n in (0, 2):
            upper, lower = (mix((n, LANES + n, n + 1, LANES + n + 1), *pair) for pair in ((a, b), (c, d)))
            target.store(target.index(column + n), mix((0, 1, LANES, LANES + 1), upper, lower))
            target.store(target.index(column + n + 1), mix((2, 3, LANES + 2, LANES + 3), upper, lower))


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
