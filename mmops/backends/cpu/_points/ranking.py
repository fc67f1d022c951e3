"""Indices that can be ranked beside distances.

A key is an index in the bits of a positive, normal float. Keys compare as their indices do, and are exact
past 2^24, where a float32's own value is not.
"""

from __future__ import annotations

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._simd import Mask, Vector, where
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
)

_FRACTION_BITS = {32: 23, 64: 52}


@intrinsic
def key_of(typer: Typer, like: Type, index: Type) -> Lowering:
    """Return the key of an index below 2,130,706,432, as a float of the array `like`."""
    width = like.dtype.bitwidth

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        bits = builder.add(args[1], args[1].type(1 << _FRACTION_BITS[width]))
        bits = builder.trunc(bits, INT32) if width == 32 else bits
        return builder.bitcast(bits, context.get_value_type(like.dtype))

    return like.dtype(like, types.int64), generate


@intrinsic
def index_of(typer: Typer, key: Type) -> Lowering:
    """Undo `key_of`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        bits = builder.bitcast(args[0], ir.IntType(key.bitwidth))
        bits = builder.zext(bits, ir.IntType(64)) if key.bitwidth == 32 else bits
        return builder.sub(bits, bits.type(1 << _FRACTION_BITS[key.bitwidth]))

    return types.int64(key), generate


@step
def precede(ranks: Vector, keys: Vector, rank: Vector, key: Vector) -> Mask:
    """Compare by rank, and then by key. Without AVX-512, `&` and `|` of masks would cost thrice as much."""
    return where(ranks == rank, keys, ranks) < where(ranks == rank, key, rank)
