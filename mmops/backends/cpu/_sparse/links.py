"""Listing one tap's links in a single pass, with the compress instruction of AVX-512."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, prefetch
from mmops.backends.cpu._simd.codegen import (
    INT32,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    constant,
    emit_call,
    emit_load,
    emit_prefix_mask,
    emit_splat,
    emit_store,
)

_COMPRESS = "llvm.x86.avx512.mask.compress.{}"


class Links(NamedTuple):
    """The entries that are not negative, and their rows. Both are int32, with room for `LANES` more."""

    entries: Array
    rows: Array


@intrinsic
def _append(typer: Typer, links: Type, end: Type, entries: Type, first: Type, count: Type) -> Lowering:
    """Append the links among `count` entries, at most `LANES`, and return the new end."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        lists, at, table, row, lanes = args
        within = emit_prefix_mask(builder, lanes)
        linked = emit_load(context, builder, entries, table, row, within)
        rows = builder.add(emit_splat(builder, builder.trunc(row, INT32)), constant(INT32, range(LANES)))
        is_link = builder.and_(within, builder.icmp_signed(">=", linked, constant(INT32, 0)))
        for array, values in zip(cgutils.unpack_tuple(builder, lists), (linked, rows), strict=True):
            packed = emit_call(builder, _COMPRESS, values.type, [values, values, is_link])
            emit_store(context, builder, entries, array, at, packed)
        bits = builder.zext(builder.bitcast(is_link, ir.IntType(LANES)), at.type)
        return builder.add(at, builder.ctpop(bits))

    return types.intp(links, types.intp, entries, types.intp, types.intp), generate


@step
def list_links(links: Links, table: Array, rows: int, tap: int, first: int, end: int) -> int:
    """List the links of the rows `first` to `end`, and return how many. The next tap starts to be fetched."""
    entries, count, row = table[tap * rows :], 0, first
    while row + LANES < end:
        prefetch(entries, rows + row)
        count, row = _append(links, count, entries, row, LANES), row + LANES
    return _append(links, count, entries, row, end - row)
