"""Blocks: tuples of vectors along a pixel's channels. Several sums hide the latency of a multiply-add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._simd.vectors import (
    LANES,
    emit_fma,
    emit_load,
    emit_store,
    first_lanes,
    repeat,
    vector_of,
)

# The longest block leaves registers for what is added to it.
_LONG, _MIDDLE = (8, 4) if HAS_WIDE_REGISTERS else (4, 2)


def _starts(builder: Any, at: Any, vectors: int) -> list[Any]:
    return [builder.add(at, at.type(vector * LANES)) for vector in range(vectors)]


def block_loader(vectors: int) -> Any:
    """Make `load(array, at, count)`. A block of one vector has `count` lanes, and a longer one is whole."""

    @intrinsic
    def load(typing_context: Any, array: Any, at: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            mask = first_lanes(builder, args[2]) if vectors == 1 else None
            starts = _starts(builder, args[1], vectors)
            return cgutils.pack_array(
                builder, [emit_load(context, builder, array, args[0], at, mask) for at in starts]
            )

        return types.UniTuple(vector_of(array), vectors)(array, types.intp, types.intp), generate

    return load


def block_filler(vectors: int) -> Any:
    """Make `fill(vector)`, which returns a block of that vector."""

    @intrinsic
    def fill(typing_context: Any, vector: Any) -> Any:
        block = types.UniTuple(vector, vectors)
        return block(vector), lambda context, builder, _, args: cgutils.pack_array(builder, [*args] * vectors)

    return fill


@intrinsic
def store_block(typing_context: Any, array: Any, at: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2])
        for start, value in zip(_starts(builder, args[1], len(block)), values, strict=True):
            emit_store(context, builder, array, args[0], start, value)

    return types.none(array, types.intp, block), generate


@intrinsic
def add_scaled(typing_context: Any, sums: Any, block: Any, weight: Any) -> Any:
    """Return `sums + block * weight`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(*(cgutils.unpack_tuple(builder, each) for each in args[:2]), strict=True)
        weights = repeat(builder, args[2])
        return cgutils.pack_array(
            builder, [emit_fma(builder, value, weights, total) for total, value in pairs]
        )

    return sums(sums, block, sums.dtype.dtype), generate


@intrinsic
def dot(typing_context: Any, one: Any, other: Any) -> Any:
    """Return a vector whose lanes add up to the dot product of two blocks."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = list(zip(*(cgutils.unpack_tuple(builder, each) for each in args), strict=True))
        chains = [builder.fmul(*pair) for pair in pairs[:2]]
        for at, (left, right) in enumerate(pairs[2:]):
            chains[at % 2] = emit_fma(builder, left, right, chains[at % 2])
        return functools.reduce(functools.partial(ir.IRBuilder.fadd, builder), chains)

    return one.dtype(one, other), generate


def over_channels(make: Callable[[Any, Any], Any]) -> Any:
    """Return a step `(channels, args)` that covers the channels with ever shorter blocks, down to one vector.

    `make(load, fill)` returns the step `(channel, count, args)` for one length of block.
    """
    long, middle, short = (
        make(block_loader(vectors), block_filler(vectors)) for vectors in (_LONG, _MIDDLE, 1)
    )

    @step
    def cover(channels: int, args: Any) -> None:
        channel = 0
        while channel < channels:
            count = channels - channel
            if count >= _LONG * LANES:
                long(channel, count, args)
                channel += _LONG * LANES
            elif count >= _MIDDLE * LANES:
                middle(channel, count, args)
                channel += _MIDDLE * LANES
            else:
                short(channel, count, args)
                channel += LANES

    return cover
