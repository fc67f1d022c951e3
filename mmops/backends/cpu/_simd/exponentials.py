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
# Taylor's series for float64. For float32, shorter ones through Chebyshev's nodes, good to 2e-7.
_EXP_DOUBLE = [1 / math.factorial(n) for n in range(14)]
_EXP_SINGLE = [1, 1, 0.4999937214, 0.1666657703, 0.0418756445, 0.0083631731]
_ATANH_DOUBLE = [2 / (2 * n + 1) for n in range(16)]
_ATANH_SINGLE = [1.9999996803, 0.6667584867, 0.3959318568, 0.3420361937]


def _like(vector: Value, value: float) -> Value:
    return constant(vector.type.element, value)


def _is_double(vector: Value) -> bool:
    return isinstance(vector.type.element, ir.DoubleType)


def _emit_polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = emit_fma(builder, total, x, _like(x, coefficient))
    return total


@intrinsic
def exp_negative(typer: Typer, vector: Type) -> Lowering:
    """Return `exp(x)` for `x <= 0`, as `2 ** power * exp(rest)`. What would be subnormal is 0."""

    def emit(builder: Builder, x: Value) -> Value:
        width, mantissa, bias = (64, 52, 1023) if _is_double(x) else (32, 23, 127)
        # Adding this rounds to a whole number, which lands in the low bits as a biased exponent.
        rounder = _like(x, 1.5 * 2**mantissa + bias)
        shifted = emit_fma(builder, x, _like(x, math.log2(math.e)), rounder)
        power = builder.fsub(shifted, rounder)
        rest = emit_fma(builder, power, _like(x, -_LN2_HIGH), x)
        rest = emit_fma(builder, power, _like(x, -_LN2_LOW), rest)
        bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(width), LANES))
        scale = builder.bitcast(builder.shl(bits, _like(bits, mantissa)), x.type)
        series = _emit_polynomial(builder, rest, _EXP_DOUBLE if _is_double(x) else _EXP_SINGLE)
        underflows = builder.fcmp_ordered("<", x, _like(x, math.ceil((1 - bias) * math.log(2))))
        return builder.select(underflows, _like(x, 0), builder.fmul(series, scale))

    return lanewise(emit, vector)


@intrinsic
def log1p_unit(typer: Typer, vector: Type) -> Lowering:
    """Return `log(1 + x)` for `x` in 0..1, as `2 atanh(x / (2 + x))`."""

    def emit(builder: Builder, x: Value) -> Value:
        ratio = builder.fdiv(x, builder.fadd(x, _like(x, 2)))
        coefficients = _ATANH_DOUBLE if _is_double(x) else _ATANH_SINGLE
        return builder.fmul(ratio, _emit_polynomial(builder, builder.fmul(ratio, ratio), coefficients))

    return lanewise(emit, vector)
