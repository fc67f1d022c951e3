"""Rows of 1,024 bits, each kept as `LANES` consecutive int64."""

from __future__ import annotations

import functools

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
    emit_load,
    emit_store,
)


@intrinsic
def merge_row(typer: Typer, words: Type, target: Type, source: Type) -> Lowering:
    """Set in the row at `target` every bit of the row at `source`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        array, *starts = args
        merged = builder.or_(*[emit_load(context, builder, words, array, at) for at in starts])
        emit_store(context, builder, words, array, starts[0], merged)

    return types.none(words, types.intp, types.intp), generate


@intrinsic
def shared_groups(typer: Typer, words: Type, rows: Type) -> Lowering:
    """Return a bit for each group of 16 bits: whether one of them is set in all the rows that start there."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        array, starts = args[0], cgutils.unpack_tuple(builder, args[1])
        loaded = [emit_load(context, builder, words, array, at) for at in starts]
        groups = ir.VectorType(ir.IntType(16), 4 * LANES)
        shared = builder.bitcast(functools.reduce(builder.and_, loaded), groups)
        return builder.bitcast(builder.icmp_unsigned("!=", shared, groups(None)), ir.IntType(64))

    return types.int64(words, types.UniTuple(types.intp, len(rows))), generate


@intrinsic
def bit_count(typer: Typer, word: Type) -> Lowering:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(*args)
