"""Vectors of 16 floats for Numba kernels, so that sums stay in registers.

They are LLVM vectors, which it maps to whatever the processor has. They take `+ - * /` and comparisons,
with a vector or a scalar on either side; a comparison gives a mask, which takes `&` and `|`. Arrays are
flat. One of int16 holds bfloat16 and one of uint16 float16 (see `memory.flat`): both load as float32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS

LANES = 16
_I32 = ir.IntType(32)
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


MASK = Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = (
            ir.IntType(1) if vector.dtype == types.boolean else manager.lookup(vector.dtype).get_value_type()
        )
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def vector_of(array: Any) -> Vector:
    return Vector(types.float64 if array.dtype == types.float64 else types.float32)


def _constant(lane: Any, values: Any) -> Any:
    values = [values] * LANES if isinstance(values, int | float) else list(values)
    return ir.Constant(ir.VectorType(lane, LANES), values)


def repeat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _I32(0))
    return builder.shuffle_vector(one, one, _constant(_I32, 0))


def pick(builder: Any, lanes: Iterable[int], first: Any, second: Any = None) -> Any:
    """Emit the vector of these lanes, counted through `first` and then `second`."""
    picked = list(lanes)
    mask = ir.Constant(ir.VectorType(_I32, len(picked)), picked)
    return builder.shuffle_vector(first, first if second is None else second, mask)


def call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    """Emit a call of an LLVM intrinsic, where `{}` in its name stands for its vector type."""
    vector = next(each.type for each in args if isinstance(each.type, ir.VectorType))
    name = name.format(f"v{LANES}{vector.element.intrinsic_name}")
    function_type = ir.FunctionType(result, [each.type for each in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd.{}", a.type, [a, b, c])


def first_lanes(builder: Any, count: Any) -> Any:
    """Emit the mask of the lanes below `count`, which may be negative or above `LANES`."""
    return builder.icmp_signed(
        "<", _constant(_I32, range(LANES)), repeat(builder, builder.trunc(count, _I32))
    )


def _address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, mask: Any) -> Any:
    array = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        lanes = builder.add(repeat(builder, at), _constant(at.type, range(LANES)))
        outside = builder.icmp_unsigned(">=", lanes, repeat(builder, array.nitems))
        with builder.if_then(_any(builder, outside if mask is None else builder.and_(outside, mask))):
            context.call_conv.return_user_exc(builder, IndexError, ("vector access is out of bounds",))
    stored = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(array.data, [at]), stored.as_pointer())


def emit_load(context: Any, builder: Any, array_type: Any, array: Any, at: Any, mask: Any = None) -> Any:
    address = _address(context, builder, array_type, array, at, mask)
    stored = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    if mask is None:
        value = builder.load(address, align=1)
    else:
        name = f"llvm.masked.load.v{LANES}{stored.element.intrinsic_name}.p0"
        value = call(builder, name, stored, [address, _I32(1), mask, ir.Constant(stored, None)])
    floats = ir.VectorType(ir.FloatType(), LANES)
    if array_type.dtype == types.int16:
        return builder.bitcast(
            builder.shl(builder.zext(value, ir.VectorType(_I32, LANES)), _constant(_I32, 16)), floats
        )
    if array_type.dtype == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), LANES)), floats)
    return value


def emit_store(
    context: Any, builder: Any, array_type: Any, array: Any, at: Any, value: Any, mask: Any = None
) -> None:
    address = _address(context, builder, array_type, array, at, mask)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    if array_type.dtype == types.int16:
        value = builder.trunc(_round_to_bfloat16(builder, value), shorts)
    elif array_type.dtype == types.uint16:
        value = builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), shorts)
    if mask is None:
        builder.store(value, address, align=1)
    else:
        call(builder, "llvm.masked.store.{}.p0", ir.VoidType(), [value, address, _I32(1), mask])


def emit_first_lanes(builder: Any, count: Any, access: Callable[[Any], Any]) -> Any:
    """Emit `access(mask)` for the lanes below `count`. Where masks are slow, whole vectors go without."""
    if HAS_WIDE_REGISTERS:
        return access(first_lanes(builder, count))
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            outcomes = [(access(None), builder.block)]
        with part:
            outcomes.append((access(first_lanes(builder, count)), builder.block))
    if outcomes[0][0] is None:
        return None
    value = builder.phi(outcomes[0][0].type)
    for outcome in outcomes:
        value.add_incoming(*outcome)
    return value


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    bits, sixteen = builder.bitcast(value, ir.VectorType(_I32, LANES)), _constant(_I32, 16)
    to_even = builder.add(
        builder.and_(builder.lshr(bits, sixteen), _constant(_I32, 1)), _constant(_I32, 0x7FFF)
    )
    rounded = builder.lshr(builder.add(bits, to_even), sixteen)
    return builder.select(builder.fcmp_unordered("uno", value, value), _constant(_I32, 0x7FC0), rounded)


def _any(builder: Any, mask: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


@step
def whole_vectors(count: int) -> int:
    """Round a count up to a multiple of `LANES`."""
    return (count + LANES - 1) & -LANES


@intrinsic
def load(typing_context: Any, array: Any, at: Any) -> Any:
    """Return `array[at : at + LANES]`."""
    return vector_of(array)(array, types.intp), lambda c, b, _, args: emit_load(c, b, array, *args)


@intrinsic
def load_first(typing_context: Any, array: Any, at: Any, count: Any) -> Any:
    """Load only the first `count` lanes, and give 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_first_lanes(builder, args[2], partial(emit_load, context, builder, array, *args[:2]))

    return vector_of(array)(array, types.intp, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, at: Any, value: Any) -> Any:
    """Set `array[at : at + LANES]`."""
    return types.none(array, types.intp, vector_of(array)), lambda c, b, _, args: emit_store(
        c, b, array, *args
    )


@intrinsic
def store_first(typing_context: Any, array: Any, at: Any, value: Any, count: Any) -> Any:
    """Store only the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_first_lanes(builder, args[3], partial(emit_store, context, builder, array, *args[:3]))

    return types.none(array, types.intp, vector_of(array), types.intp), generate


@intrinsic
def splat(typing_context: Any, array: Any, value: Any) -> Any:
    """Return `value` in every lane, in the type of vector that `array` loads as."""
    vector = vector_of(array)
    return vector(array, vector.dtype), lambda context, builder, _, args: repeat(builder, args[1])


def _as_vectors(context: Any, builder: Any, operands: Any, values: Any) -> list[Any]:
    """Broadcast the scalars among the operands, in the type of the vectors."""
    dtype = next(each.dtype for each in operands if isinstance(each, Vector))
    return [
        value if isinstance(each, Vector) else repeat(builder, context.cast(builder, value, each, dtype))
        for each, value in zip(operands, values, strict=True)
    ]


def _common(*operands: Any) -> Vector | None:
    vectors = {each for each in operands if isinstance(each, Vector)}
    fits = len(vectors) == 1 and all(isinstance(each, Vector | types.Number) for each in operands)
    return vectors.pop() if fits else None


def lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Return what an intrinsic returns, for `emit(builder, *vectors)` on vectors and broadcast scalars."""
    vector = _common(*operands)
    return vector and (vector(*operands), lambda c, b, _, args: emit(b, *_as_vectors(c, b, operands, args)))


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused where the processor can."""
    return lanewise(emit_fma, a, b, c)


@intrinsic
def minimum(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the smaller, or `b` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y), a, b)


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the larger, or `b` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), a, b)


@intrinsic
def where(typing_context: Any, mask: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_as_vectors(context, builder, (a, b), args[1:]))

    vector = _common(a, b)
    return vector and (vector(MASK, a, b), generate)


@intrinsic
def is_nan(typing_context: Any, vector: Any) -> Any:
    return MASK(vector), lambda context, builder, _, args: builder.fcmp_unordered("uno", args[0], args[0])


@intrinsic
def any_lane(typing_context: Any, mask: Any) -> Any:
    return types.boolean(MASK), lambda context, builder, _, args: _any(builder, args[0])


@intrinsic
def lane_sum(typing_context: Any, vector: Any) -> Any:
    """Add up the lanes, pairwise and always in the same order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for distance in (8, 4, 2, 1):
            value = builder.fadd(value, pick(builder, [lane ^ distance for lane in range(LANES)], value))
        return builder.extract_element(value, _I32(0))

    return vector.dtype(vector), generate


def _define_operator(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    type_callable(function)(lambda context: lambda a, b: _common(a, b) and (result or _common(a, b)))

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature.args, args))

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)


for _name, _emit in (
    ("add", "fadd"),
    ("sub", "fsub"),
    ("mul", "fmul"),
    ("truediv", "fdiv"),
    ("and", "and_"),
    ("or", "or_"),
):
    for _function in (f"__{_name}__", f"__i{_name}__"):
        _define_operator(getattr(operator, _function), getattr(ir.IRBuilder, _emit))
for _comparison, _symbol in _COMPARISONS.items():
    _define_operator(
        _comparison, lambda builder, a, b, symbol=_symbol: builder.fcmp_ordered(symbol, a, b), MASK
    )
