"""Numba's type for a vector, and the LLVM IR that intrinsics on vectors are made of.

An `@intrinsic` runs at compile time. It gets the types of its arguments, and returns its signature and a
function that emits its IR. Kernels never call what is here; intrinsics do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import base, cgutils, typing
from numba.extending import models, register_model

from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS

Typer: TypeAlias = typing.Context
Type: TypeAlias = types.Type
Signature: TypeAlias = typing.Signature
Context: TypeAlias = base.BaseContext
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Values: TypeAlias = Sequence[Value]
# What an intrinsic returns. None says that it does not take these types.
Lowering: TypeAlias = "tuple[Signature, Callable[[Context, Builder, Signature, Values], Value | None]] | None"

LANES = 16
INT32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


MASK_TYPE = VectorType(types.boolean)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: numba.core.datamodel.DataModelManager, vector: VectorType) -> None:
        is_mask = vector.dtype == types.boolean
        lane = ir.IntType(1) if is_mask else manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def vector_of(array: Type) -> VectorType:
    """Return the type of vector that an array loads as."""
    return VectorType(types.float64 if array.dtype == types.float64 else types.float32)


def constant(lane: ir.Type, values: float | Iterable[float]) -> Value:
    """Return the vector of these values, or of one value in every lane."""
    lanes = [values] * LANES if isinstance(values, int | float) else list(values)
    return ir.Constant(ir.VectorType(lane, len(lanes)), lanes)


def emit_splat(builder: Builder, scalar: Value) -> Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, INT32(0))
    return builder.shuffle_vector(one, one, constant(INT32, 0))


def emit_shuffle(builder: Builder, lanes: Iterable[int], first: Value, second: Value | None = None) -> Value:
    """Emit the vector of these lanes, which are numbered through `first` and then `second`."""
    return builder.shuffle_vector(first, first if second is None else second, constant(INT32, lanes))


def emit_call(builder: Builder, name: str, result: ir.Type, args: Values) -> Value:
    """Emit a call of an LLVM intrinsic, where `{}` in its name stands for its first vector's type."""
    vector = next(each.type for each in args if isinstance(each.type, ir.VectorType))
    name = name.format(f"v{LANES}{vector.element.intrinsic_name}")
    function_type = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return emit_call(builder, "llvm.fmuladd.{}", a.type, [a, b, c])


def emit_any(builder: Builder, mask: Value) -> Value:
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


def emit_prefix_mask(builder: Builder, count: Value) -> Value:
    """Emit the mask of the lanes below `count`, which may be negative or above `LANES`."""
    counts = emit_splat(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", constant(INT32, range(LANES)), counts)


def emit_prefix_access(builder: Builder, count: Value, access: Callable[[Value | None], Value]) -> Value:
    """Emit `access(mask)` for the lanes below `count`. Where masks are slow, whole vectors go without."""
    if HAS_WIDE_REGISTERS:
        return access(emit_prefix_mask(builder, count))
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            unmasked, whole_block = access(None), builder.block
        with part:
            masked, part_block = access(emit_prefix_mask(builder, count)), builder.block
    if unmasked is None:  # A store.
        return None
    value = builder.phi(unmasked.type)
    value.add_incoming(unmasked, whole_block)
    value.add_incoming(masked, part_block)
    return value


def emit_load(
    context: Context, builder: Builder, array_type: Type, array: Value, at: Value, mask: Value | None = None
) -> Value:
    """Emit a load that widens half floats, and gives 0 in the lanes that `mask` leaves out."""
    address = _emit_address(context, builder, array_type, array, at, mask)
    stored = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    if mask is None:
        value = builder.load(address, align=1)
    else:
        name = f"llvm.masked.load.v{LANES}{stored.element.intrinsic_name}.p0"
        value = emit_call(builder, name, stored, [address, INT32(1), mask, ir.Constant(stored, None)])
    floats = ir.VectorType(ir.FloatType(), LANES)
    if array_type.dtype == types.int16:
        widened = builder.zext(value, ir.VectorType(INT32, LANES))
        return builder.bitcast(builder.shl(widened, constant(INT32, 16)), floats)
    if array_type.dtype == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), LANES)), floats)
    return value


def emit_store(
    context: Context,
    builder: Builder,
    array_type: Type,
    array: Value,
    at: Value,
    value: Value,
    mask: Value | None = None,
) -> None:
    """Emit a store that rounds to half floats where the array holds those."""
    address = _emit_address(context, builder, array_type, array, at, mask)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    if array_type.dtype == types.int16:
        value = builder.trunc(_emit_bfloat16_bits(builder, value), shorts)
    elif array_type.dtype == types.uint16:
        value = builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), shorts)
    if mask is None:
        builder.store(value, address, align=1)
    else:
        emit_call(builder, "llvm.masked.store.{}.p0", ir.VoidType(), [value, address, INT32(1), mask])


def _emit_address(
    context: Context, builder: Builder, array_type: Type, array: Value, at: Value, mask: Value | None
) -> Value:
    fields = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        lanes = builder.add(emit_splat(builder, at), constant(at.type, range(LANES)))
        outside = builder.icmp_unsigned(">=", lanes, emit_splat(builder, fields.nitems))
        with builder.if_then(emit_any(builder, outside if mask is None else builder.and_(outside, mask))):
            context.call_conv.return_user_exc(builder, IndexError, ("vector access is out of bounds",))
    stored = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(fields.data, [at]), stored.as_pointer())


def _emit_bfloat16_bits(builder: Builder, value: Value) -> Value:
    """Round to the nearest, and ties to even."""
    bits, sixteen = builder.bitcast(value, ir.VectorType(INT32, LANES)), constant(INT32, 16)
    is_odd = builder.and_(builder.lshr(bits, sixteen), constant(INT32, 1))
    rounded = builder.lshr(builder.add(bits, builder.add(is_odd, constant(INT32, 0x7FFF))), sixteen)
    return builder.select(builder.fcmp_unordered("uno", value, value), constant(INT32, 0x7FC0), rounded)
