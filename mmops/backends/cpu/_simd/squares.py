"""A square of 16 by 16 floats as a tuple of vectors, which AVX-512 can hold in its registers."""

from __future__ import annotations

from typing import TypeAlias

import numba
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
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    vector_of,
)
from mmops.backends.cpu._simd.vectors import Vector

Square: TypeAlias = tuple[Vector, ...]


def _rows(builder: Builder, at: Value) -> Values:
    return [builder.add(at, at.type(row * LANES)) for row in range(LANES)]


def _emit_factors(context: Context, builder: Builder, kind: Type, array: Value, at: Value) -> Values:
    """Emit a vector filled with each of the 16 floats from `at` on."""
    fields = context.make_array(kind)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        for end in (at, builder.add(at, at.type(LANES - 1))):
            cgutils.do_boundscheck(context, builder, end, fields.nitems)
    # An empty instruction keeps the index out of the address, where it would split each multiply-add in two.
    address = builder.gep(fields.data, [at])
    address = builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)
    return [emit_splat(builder, builder.load(builder.gep(address, [at.type(k)]))) for k in range(LANES)]


@intrinsic
def load_square(typer: Typer, array: Type, at: Type) -> Lowering:
    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        rows = [emit_load(context, builder, array, args[0], row) for row in _rows(builder, args[1])]
        return context.make_tuple(builder, signature.return_type, rows)

    return types.UniTuple(vector_of(array), LANES)(array, types.intp), generate


@intrinsic
def store_square(typer: Typer, array: Type, at: Type, square: Type) -> Lowering:
    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        for row, value in zip(_rows(builder, args[1]), cgutils.unpack_tuple(builder, args[2]), strict=True):
            emit_store(context, builder, array, args[0], row, value)

    return types.none(array, types.intp, square), generate


@intrinsic
def plus_product(typer: Typer, total: Type, array: Type, at: Type, square: Type) -> Lowering:
    """Return `total + array[at : at + 16] @ square`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        factors = _emit_factors(context, builder, array, *args[1:3])
        rows = cgutils.unpack_tuple(builder, args[3])
        sums = [args[0], builder.fmul(factors[0], rows[0])]  # Two, so that each waits for half as many steps.
        for k in range(1, LANES):
            sums[1 - k % 2] = emit_fma(builder, factors[k], rows[k], sums[1 - k % 2])
        return builder.fadd(*sums)

    return total(total, array, types.intp, square), generate


@intrinsic
def plus_outer_product(typer: Typer, square: Type, array: Type, at: Type, vector: Type) -> Lowering:
    """Return `square + outer(array[at : at + 16], vector)`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        factors = _emit_factors(context, builder, array, *args[1:3])
        terms = zip(factors, cgutils.unpack_tuple(builder, args[0]), strict=True)
        rows = [emit_fma(builder, factor, args[3], row) for factor, row in terms]
        return context.make_tuple(builder, square, rows)

    return square(square, array, types.intp, vector), generate
