"""Arithmetic on vectors, lane by lane. A scalar operand is broadcast, in the vector's dtype."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._simd.codegen import (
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
    VectorType,
    emit_call,
    emit_fma,
    emit_splat,
    vector_of,
)

# For annotations. These values exist only inside compiled code.
Vector: TypeAlias = Any  # 16 float32 or float64.
Mask: TypeAlias = Any  # 16 bools.
Real: TypeAlias = Any  # One float32 or float64, in its array's dtype. Beside a `float` it becomes float64.


@step
def whole_vectors(count: int) -> int:
    """Round a count up to a multiple of `LANES`."""
    return (count + LANES - 1) & -LANES


def _common_type(*operands: Type) -> VectorType | None:
    """Return the one type of vector among the operands, if all others are numbers."""
    vectors = {each for each in operands if isinstance(each, VectorType)}
    fits = len(vectors) == 1 and all(isinstance(each, VectorType | types.Number) for each in operands)
    return vectors.pop() if fits else None


def _broadcast(context: Context, builder: Builder, operands: Sequence[Type], values: Values) -> Values:
    dtype = next(each.dtype for each in operands if isinstance(each, VectorType))
    return [
        value
        if isinstance(each, VectorType)
        else emit_splat(builder, context.cast(builder, value, each, dtype))
        for each, value in zip(operands, values, strict=True)
    ]


def lanewise(emit: Callable[..., Value], *operands: Type) -> Lowering:
    """Lower an intrinsic to `emit(builder, *vectors)`, with its scalar operands broadcast."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        return emit(builder, *_broadcast(context, builder, operands, args))

    vector = _common_type(*operands)
    return None if vector is None else (vector(*operands), generate)


@intrinsic
def splat(typer: Typer, array: Type, value: Type) -> Lowering:
    """Return `value` in every lane, in the type of vector that `array` loads as."""
    vector = vector_of(array)
    return vector(array, vector.dtype), lambda context, builder, _, args: emit_splat(builder, args[1])


@intrinsic
def fma(typer: Typer, a: Type, b: Type, c: Type) -> Lowering:
    """Return `a * b + c`, fused where the processor can."""
    return lanewise(emit_fma, a, b, c)


@intrinsic
def minimum(typer: Typer, a: Type, b: Type) -> Lowering:
    """Return the smaller, or `b` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y), a, b)


@intrinsic
def maximum(typer: Typer, a: Type, b: Type) -> Lowering:
    """Return the larger, or `b` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), a, b)


@intrinsic
def floor(typer: Typer, vector: Type) -> Lowering:
    return lanewise(lambda builder, x: emit_call(builder, "llvm.floor.{}", x.type, [x]), vector)


@intrinsic
def sqrt(typer: Typer, vector: Type) -> Lowering:
    return lanewise(lambda builder, x: emit_call(builder, "llvm.sqrt.{}", x.type, [x]), vector)


@intrinsic
def where(typer: Typer, mask: Type, a: Type, b: Type) -> Lowering:
    """As `torch.where`. At least one of `a` and `b` is a vector."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        condition, *choices = args
        return builder.select(condition, *_broadcast(context, builder, (a, b), choices))

    vector = _common_type(a, b)
    return None if vector is None else (vector(MASK_TYPE, a, b), generate)


@intrinsic
def is_nan(typer: Typer, vector: Type) -> Lowering:
    return MASK_TYPE(vector), lambda context, builder, _, args: builder.fcmp_unordered("uno", *args, *args)


def _define_operator(name: str, emit: Callable[..., Value], result: VectorType | None = None) -> None:
    def result_type(a: Type, b: Type) -> VectorType | None:
        return _common_type(a, b) and (result or _common_type(a, b))

    def generate(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return emit(builder, *_broadcast(context, builder, signature.args, args))

    function = getattr(operator, f"__{name}__")
    type_callable(function)(lambda typer: result_type)
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operands)(generate)


_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "and": "and_", "or": "or_"}
for _name, _instruction in _INSTRUCTIONS.items():
    _define_operator(_name, getattr(Builder, _instruction))
    _define_operator(f"i{_name}", getattr(Builder, _instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(
        _name, lambda builder, a, b, symbol=_symbol: builder.fcmp_ordered(symbol, a, b), MASK_TYPE
    )
