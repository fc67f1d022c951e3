"""Writing a large result past the caches, so that it is not read first and evicts nothing."""

from __future__ import annotations

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu._simd.codegen import (
    INT32,
    LANES,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    emit_prefix_mask,
    emit_store,
)

_LINE_BYTES = 64
_LINE = ir.VectorType(INT32, _LINE_BYTES // 4)
_LEAST_BYTES = 16 << 20  # The next layer would find a smaller result in the cache.


def is_worth_streaming(result: Tensor) -> bool:
    return result.nbytes >= _LEAST_BYTES


def _emit_stream(builder: Builder, value: Value, address: Value) -> None:
    store = builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=_LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))


@intrinsic
def store_out(typer: Typer, target: Type, at: Type, block: Type, streams: Type) -> Lowering:
    """Store as much of a block as fits in `target`. Whole lines go past the caches if it `streams`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        into, first, vectors, may_stream = args
        fields, number = context.make_array(target)(context, builder, into), first.type
        starts = [builder.add(first, number(vector * LANES)) for vector in range(len(block))]
        parts = list(zip(starts, cgutils.unpack_tuple(builder, vectors), strict=True))
        fits = builder.icmp_signed("<=", builder.add(starts[-1], number(LANES)), fields.nitems)
        in_line = builder.and_(
            builder.ptrtoint(builder.gep(fields.data, [first]), number), number(_LINE_BYTES - 1)
        )
        may_stream = builder.and_(may_stream, builder.icmp_unsigned("==", in_line, number(0)))
        with builder.if_else(fits, likely=True) as (whole, clipped):
            with whole, builder.if_else(may_stream) as (past, through):
                with past:
                    for start, vector in parts:
                        _emit_stream(builder, vector, builder.gep(fields.data, [start]))
                with through:
                    for start, vector in parts:
                        emit_store(context, builder, target, into, start, vector)
            with clipped:
                for start, vector in parts:
                    mask = emit_prefix_mask(builder, builder.sub(fields.nitems, start))
                    emit_store(context, builder, target, into, start, vector, mask)

    if target.dtype != block.dtype.dtype:
        return None
    return types.none(target, types.intp, block, types.boolean), generate


@intrinsic
def copy_out(typer: Typer, target: Type, at: Type, source: Type, count: Type, streams: Type) -> Lowering:
    """Set `target[at : at + count]` to `source[:count]`: past the caches, if it `streams` whole lines.

    A thread calls `finish_streaming` after its last copy.
    """

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        into, first, values, elements, may_stream = args
        to = builder.gep(context.make_array(target)(context, builder, into).data, [first])
        since, number = context.make_array(source)(context, builder, values).data, elements.type
        if numba.config.BOUNDSCHECK:
            last = builder.add(first, builder.sub(elements, number(1)))
            cgutils.do_boundscheck(
                context, builder, last, context.make_array(target)(context, builder, into).nitems
            )
        size = builder.mul(elements, number(target.dtype.bitwidth // 8))
        ragged = builder.and_(builder.or_(builder.ptrtoint(to, number), size), number(_LINE_BYTES - 1))
        is_whole = builder.icmp_unsigned("==", ragged, number(0))
        with builder.if_else(builder.and_(may_stream, is_whole)) as (past, through):
            with past, cgutils.for_range(builder, builder.udiv(size, number(_LINE_BYTES))) as line:
                new, old = (
                    builder.gep(builder.bitcast(each, _LINE.as_pointer()), [line.index])
                    for each in (to, since)
                )
                _emit_stream(builder, builder.load(old, align=1), new)
            with through:
                cgutils.raw_memcpy(builder, to, since, size, 1)

    if target.dtype != source.dtype:
        return None
    return types.none(target, types.intp, source, types.intp, types.boolean), generate


@intrinsic
def finish_streaming(typer: Typer) -> Lowering:
    """Wait until other threads can see what this one has streamed."""

    def generate(context: Context, builder: Builder, *_: object) -> None:
        builder.fence("seq_cst")

    return types.none(), generate
