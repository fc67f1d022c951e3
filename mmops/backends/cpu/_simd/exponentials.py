"""Exponentials and logarithms of vectors, over the ranges that the kernels need."""

from __future__ import annotations

import math
from collections.abc import Sequence

from llvmlite import ir
from numba.extending import intrinsic

from mmops.backends.cpu._simd.codegen import LANES, Builder, Lowering, Type, Typer, Value, constant, emit_fma
from mmops.backends.cpu._simd.vectors import lanewise

# ln 2, split so that any exponent times the first part is exact.
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469057e-4


def _like(vector: Value, value: float) -> Value:
    return constant(vector.type.element, value)


def _is_double(vector: Value) -> bool:
    return isinstance(vector.type.element, ir.DoubleType)


def _emit_polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Emit Estrin's scheme. Horner's has a few operations less, but each waits for the one before."""
    terms = [_like(x, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [emit_fma(builder, high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], builder.fmul(x, x)
    return terms[0]


@intrinsic
def exp_negative(typer: Typer, vector: Type) -> Lowering:
    """Return `exp(x)` for `x <= 0`, as `2 ** power * exp(rest)`. What would be subnormal is 0."""

    def emit(builder: Builder, x: Value) -> Value:
        width, mantissa, bias, terms = (64, 52, 1023, 14) if _is_double(x) else (32, 23, 127, 8)
        # Adding this rounds to a whole number, which lands in the low bits as a biased exponent.
        rounder = _like(x, 1.5 * 2**mantissa + bias)
        shifted = emit_fma(builder, x, _like(x, math.log2(math.e)), rounder)
        power = builder.fsub(shifted, rounder)
        rest = emit_fma(builder, power, _like(x, -_LN2_HIGH), x)
        rest = emit_fma(builder, power, _like(x, -_LN2_LOW), rest)
        bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(width), LANES))
        scale = builder.bitcast(builder.shl(bits, _like(bits, mantissa)), x.type)
        series = _emit_polynomial(builder, rest, [1 / math.factorial(n) for n in range(terms)])
        underflows = builder.fcmp_ordered("<", x, _like(x, math.ceil((1 - bias) * math.log(2))))
        return builder.select(underflows, _like(x, 0), builder.fmul(series, scale))

    return lanewise(emit, vector)


@intrinsic
def log1p_unit(typer: Typer, vector: Type) -> Lowering:
    """Return `log(1 + x)` for `x` in 0..1, as `2 atanh(x / (2 + x))`."""

    def emit(builder: Builder, x: Value) -> Value:
        ratio = builder.fdiv(x, builder.fadd(x, _like(x, 2)))
        coefficients = [2 / (2 * n + 1) for n in range(16 if _is_double(x) else 7)]
        return builder.fmul(ratio, _emit_polynomial(builder, builder.fmul(ratio, ratio), coefficients))

    return lanewise(emit, vector)
