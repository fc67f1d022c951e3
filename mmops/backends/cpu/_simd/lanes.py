"""Steps across the lanes of a vector: shuffles, sums, and finding the lanes that a mask holds."""

from __future__ import annotations

from collections.abc import Iterable

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd.codegen import (
    INT32,
    LANES,
    MASK_TYPE,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    constant,
    emit_any,
    emit_load,
    emit_shuffle,
    emit_splat,
    vector_of,
)

_EVEN, _ODD = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
# The two shuffles that interleave two vectors.
IN_TURN = [[at // 2 + at % 2 * LANES for at in range(first, first + LANES)] for first in (0, LANES)]


def _two_shuffles(vector: Type, *shuffles: Iterable[int]) -> Lowering:
    pair = types.UniTuple(vector, 2)

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        return context.make_tuple(builder, pair, [emit_shuffle(builder, lanes, *args) for lanes in shuffles])

    return pair(vector, vector), generate


@intrinsic
def deinterleave(typer: Typer, low: Type, high: Type) -> Lowering:
    """Return the even and the odd elements of two vectors laid end to end."""
    return _two_shuffles(low, _EVEN, _ODD)


@intrinsic
def interleave(typer: Typer, even: Type, odd: Type) -> Lowering:
    """Undo `deinterleave`."""
    return _two_shuffles(even, *IN_TURN)


@intrinsic
def lane_sum(typer: Typer, vector: Type) -> Lowering:
    """Add up the lanes, pairwise and always in the same order."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        (sums,) = args
        for distance in (8, 4, 2, 1):
            sums = builder.fadd(sums, emit_shuffle(builder, [lane ^ distance for lane in range(LANES)], sums))
        return builder.extract_element(sums, INT32(0))

    return vector.dtype(vector), generate


def _extreme_lane(vector: Type, beats: str) -> Lowering:
    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        (best,) = args
        for half in (8, 4, 2, 1):
            low, high = (emit_shuffle(builder, range(start, start + half), best) for start in (0, half))
            best = builder.select(builder.fcmp_ordered(beats, low, high), low, high)
        return builder.extract_element(best, INT32(0))

    return vector.dtype(vector), generate


@intrinsic
def lane_max(typer: Typer, vector: Type) -> Lowering:
    """Return the largest lane, of a vector that has no NaN."""
    return _extreme_lane(vector, ">")


@intrinsic
def lane_min(typer: Typer, vector: Type) -> Lowering:
    """Return the smallest lane, of a vector that has no NaN."""
    return _extreme_lane(vector, "<")


@intrinsic
def row_sums(typer: Typer, array: Type, at: Type) -> Lowering:
    """Return the sum of each of 16 consecutive vectors, for far less than 16 calls of `lane_sum`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        values, first = args
        starts = [builder.add(first, first.type(row * LANES)) for row in range(LANES)]
        rows = [emit_load(context, builder, array, values, start) for start in starts]
        while len(rows) > 1:
            rows = [
                builder.fadd(emit_shuffle(builder, _EVEN, a, b), emit_shuffle(builder, _ODD, a, b))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    return vector_of(array)(array, types.intp), generate


@intrinsic
def any_lane(typer: Typer, mask: Type) -> Lowering:
    return types.boolean(MASK_TYPE), lambda context, builder, _, args: emit_any(builder, *args)


@intrinsic
def first_lane(typer: Typer, mask: Type) -> Lowering:
    """Return the first lane that a mask holds, or `LANES`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        zeros = builder.cttz(builder.bitcast(*args, ir.IntType(LANES)), ir.IntType(1)(0))
        return builder.zext(zeros, context.get_value_type(types.intp))

    return types.intp(mask), generate


@intrinsic
def lane_bits(typer: Typer, mask: Type) -> Lowering:
    """Return a mask as an integer, with lane 0 in its lowest bit."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        return builder.zext(builder.bitcast(*args, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def lowest_bit(typer: Typer, bits: Type) -> Lowering:
    """Return the number of the lowest bit that is set. There must be one. `bits & (bits - 1)` clears it."""
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(*args, ir.IntType(1)(1))


@intrinsic
def append_lanes(typer: Typer, array: Type, end: Type, mask: Type, first: Type) -> Lowering:
    """Store `first + lane`, for each lane that a mask holds, from `array[end]` on. Return the new end.

    Unlike a loop over `lowest_bit`, it has no branch to mispredict. It overwrites up to 16 elements.
    """

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        values, at, lanes, number = args
        fields, byte = context.make_array(array)(context, builder, values), ir.IntType(8)
        if numba.config.BOUNDSCHECK:
            cgutils.do_boundscheck(context, builder, builder.add(at, at.type(LANES - 1)), fields.nitems)
        table = context.insert_const_bytes(builder.module, _set_bits_table(), "set_bits")
        table = builder.bitcast(table, ir.VectorType(byte, 8).as_pointer())
        bits, eight = builder.bitcast(lanes, ir.VectorType(byte, 2)), ir.VectorType(at.type, 8)
        firsts = emit_shuffle(builder, [0] * 8, emit_splat(builder, number))
        for half in range(2):
            row = builder.zext(builder.extract_element(bits, INT32(half)), at.type)
            numbers = builder.add(
                builder.zext(builder.load(builder.gep(table, [row]), align=1), eight), firsts
            )
            numbers = builder.add(numbers, constant(at.type, [8 * half] * 8))
            builder.store(
                numbers, builder.bitcast(builder.gep(fields.data, [at]), eight.as_pointer()), align=8
            )
            at = builder.add(at, builder.ctpop(row))
        return at

    return (
        (types.int64(array, types.int64, MASK_TYPE, types.int64), generate)
        if array.dtype == types.int64
        else None
    )


def _set_bits_table() -> bytes:
    """Return, for each byte, the numbers of its set bits, padded to eight."""
    return b"".join(bytes(bit for bit in range(8) if byte >> bit & 1).ljust(8, b"\0") for byte in range(256))
