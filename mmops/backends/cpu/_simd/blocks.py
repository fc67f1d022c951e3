"""Register blocks: tuples of vectors along a pixel's channels.

A multiply-add takes several cycles, so a loop that keeps several sums is quicker than one that keeps one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import Step, step
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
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
    emit_prefix_mask,
    emit_shuffle,
    emit_splat,
    emit_store,
    vector_of,
)
from mmops.backends.cpu._simd.lanes import IN_TURN
from mmops.backends.cpu._simd.vectors import Vector

Block: TypeAlias = tuple[Vector, ...]

# Vectors in a block. The longest leaves registers for what is added to it.
_LONG, _MIDDLE = (8, 4) if HAS_WIDE_REGISTERS else (4, 2)


def _emit_starts(builder: Builder, at: Value, vectors: int) -> Values:
    return [builder.add(at, at.type(vector * LANES)) for vector in range(vectors)]


def block_loader(vectors: int) -> Step:
    """Make `load_block(array, at, count)`. A block of one vector has `count` lanes; a longer one is whole."""

    @intrinsic
    def load_block(typer: Typer, array: Type, at: Type, count: Type) -> Lowering:
        def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
            values, first, lanes = args
            mask = emit_prefix_mask(builder, lanes) if vectors == 1 else None
            starts = _emit_starts(builder, first, vectors)
            block = [emit_load(context, builder, array, values, start, mask) for start in starts]
            return cgutils.pack_array(builder, block)

        return types.UniTuple(vector_of(array), vectors)(array, types.intp, types.intp), generate

    return load_block


def block_filler(vectors: int) -> Step:
    """Make `fill_block(vector)`, which returns a block of that vector."""

    @intrinsic
    def fill_block(typer: Typer, vector: Type) -> Lowering:
        block = types.UniTuple(vector, vectors)
        return block(vector), lambda context, builder, _, args: cgutils.pack_array(builder, [*args] * vectors)

    return fill_block


@intrinsic
def store_block(typer: Typer, array: Type, at: Type, block: Type) -> Lowering:
    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        values, first, vectors = args
        starts = _emit_starts(builder, first, len(block))
        for start, vector in zip(starts, cgutils.unpack_tuple(builder, vectors), strict=True):
            emit_store(context, builder, array, values, start, vector)

    return types.none(array, types.intp, block), generate


@intrinsic
def add_scaled(typer: Typer, sums: Type, block: Type, weight: Type) -> Lowering:
    """Return `sums + block * weight`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        *blocks, scalar = args
        pairs = zip(*(cgutils.unpack_tuple(builder, each) for each in blocks), strict=True)
        weights = emit_splat(builder, scalar)
        return cgutils.pack_array(builder, [emit_fma(builder, each, weights, total) for total, each in pairs])

    return sums(sums, block, sums.dtype.dtype), generate


@intrinsic
def interleave_blocks(typer: Typer, even: Type, odd: Type) -> Lowering:
    """Return the block, twice as long, whose elements come from the two in turn."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        pairs = zip(*(cgutils.unpack_tuple(builder, each) for each in args), strict=True)
        return cgutils.pack_array(
            builder, [emit_shuffle(builder, half, *pair) for pair in pairs for half in IN_TURN]
        )

    return types.UniTuple(even.dtype, 2 * len(even))(even, odd), generate


@intrinsic
def dot(typer: Typer, one: Type, other: Type) -> Lowering:
    """Return a vector whose lanes add up to the dot product of two blocks."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        pairs = list(zip(*(cgutils.unpack_tuple(builder, each) for each in args), strict=True))
        chains = [builder.fmul(*pair) for pair in pairs[:2]]
        for at, (left, right) in enumerate(pairs[2:]):
            chains[at % 2] = emit_fma(builder, left, right, chains[at % 2])
        return functools.reduce(builder.fadd, chains)

    return one.dtype(one, other), generate


def over_channels(make: Callable[[Step, Step], Step]) -> Step:
    """Turn a step on one block of channels into one on all of them, in blocks as long as fit.

    `make(load_block, fill_block)` returns the step `(channel, remaining, args)` for one length of block. The
    result is called as `(channels, args)`.
    """
    long, middle, short = (make(block_loader(each), block_filler(each)) for each in (_LONG, _MIDDLE, 1))

    @step
    def all_blocks(channels: int, args: tuple[Any, ...]) -> None:
        channel = 0
        while channel < channels:
            remaining = channels - channel
            if remaining >= _LONG * LANES:
                long(channel, remaining, args)
                channel += _LONG * LANES
            elif remaining >= _MIDDLE * LANES:
                middle(channel, remaining, args)
                channel += _MIDDLE * LANES
            else:
                short(channel, remaining, args)
                channel += LANES

    return all_blocks
