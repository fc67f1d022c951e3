"""Loading and storing vectors."""

from __future__ import annotations

from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
    emit_load,
    emit_prefix_access,
    emit_store,
    vector_of,
)


@intrinsic
def load(typer: Typer, array: Type, at: Type) -> Lowering:
    """Return `array[at : at + LANES]`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        return emit_load(context, builder, array, *args)

    return vector_of(array)(array, types.intp), generate


@intrinsic
def load_first(typer: Typer, array: Type, at: Type, count: Type) -> Lowering:
    """Load only the first `count` lanes, and give 0 in the others. `count` may be outside 0..16."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        *operands, lanes = args
        return emit_prefix_access(builder, lanes, partial(emit_load, context, builder, array, *operands))

    return vector_of(array)(array, types.intp, types.intp), generate


@intrinsic
def store(typer: Typer, array: Type, at: Type, value: Type) -> Lowering:
    """Set `array[at : at + LANES]`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        emit_store(context, builder, array, *args)

    return types.none(array, types.intp, vector_of(array)), generate


@intrinsic
def store_first(typer: Typer, array: Type, at: Type, value: Type, count: Type) -> Lowering:
    """Store only the first `count` lanes. `count` may be outside 0..16."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        *operands, lanes = args
        emit_prefix_access(builder, lanes, partial(emit_store, context, builder, array, *operands))

    return types.none(array, types.intp, vector_of(array), types.intp), generate


@intrinsic
def prefetch(typer: Typer, array: Type, at: Type) -> Lowering:
    """Start to fetch the cache line of `array[at]`, which may lie outside the array."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        values, index = args
        address = builder.gep(context.make_array(array)(context, builder, values).data, [index])
        for_reading, in_all_caches, as_data = INT32(0), INT32(3), INT32(1)
        operands = [builder.bitcast(address, cgutils.voidptr_t), for_reading, in_all_caches, as_data]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)

    return types.none(array, types.intp), generate
