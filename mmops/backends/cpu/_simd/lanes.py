"""Vector steps beyond arithmetic: rounding, exponentials, and moves between lanes. See `vectors`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd.vectors import LANES, call, emit_fma, emit_load, lanewise, pick, vector_of

_I32 = ir.IntType(32)
_EVEN, _ODD = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
# ln 2, split so that any exponent times the first part is exact.
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469057e-4


def _like(vector: Any, value: float) -> Any:
    return ir.Constant(vector.type, [value] * LANES)


def _is_double(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.DoubleType)


def _polynomial(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Emit Estrin's scheme. Horner's has a few operations less, but each waits for the one before."""
    terms = [_like(x, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [emit_fma(builder, high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], builder.fmul(x, x)
    return terms[0]


@intrinsic
def floor(typing_context: Any, vector: Any) -> Any:
    return lanewise(lambda builder, x: call(builder, "llvm.floor.{}", x.type, [x]), vector)


@intrinsic
def exp_negative(typing_context: Any, vector: Any) -> Any:
    """Return `exp(x)` for `x <= 0`. What would be subnormal is 0."""

    def emit(builder: Any, x: Any) -> Any:
        width, fraction, bias, terms = (64, 52, 1023, 14) if _is_double(x) else (32, 23, 127, 8)
        # Adding this rounds to a whole number, which lands in the low bits as a biased exponent.
        rounder = _like(x, 1.5 * 2**fraction + bias)
        shifted = emit_fma(builder, x, _like(x, math.log2(math.e)), rounder)
        power = builder.fsub(shifted, rounder)
        rest = emit_fma(
            builder, power, _like(x, -_LN2_LOW), emit_fma(builder, power, _like(x, -_LN2_HIGH), x)
        )
        bits = builder.bitcast(shifted, ir.VectorType(ir.IntType(width), LANES))
        scale = builder.bitcast(builder.shl(bits, _like(bits, fraction)), x.type)
        series = _polynomial(builder, rest, [1 / math.factorial(n) for n in range(terms)])
        vanishes = builder.fcmp_ordered("<", x, _like(x, math.ceil((1 - bias) * math.log(2))))
        return builder.select(vanishes, _like(x, 0), builder.fmul(series, scale))

    return lanewise(emit, vector)


@intrinsic
def log1p_unit(typing_context: Any, vector: Any) -> Any:
    """Return `log(1 + x)` for `x` in 0..1, as `2 atanh(x / (2 + x))`."""

    def emit(builder: Any, x: Any) -> Any:
        ratio = builder.fdiv(x, builder.fadd(x, _like(x, 2)))
        coefficients = [2 / (2 * n + 1) for n in range(16 if _is_double(x) else 7)]
        return builder.fmul(ratio, _polynomial(builder, builder.fmul(ratio, ratio), coefficients))

    return lanewise(emit, vector)


@intrinsic
def unzip(typing_context: Any, low: Any, high: Any) -> Any:
    """Return the even and the odd elements of two vectors laid end to end."""
    pair = types.UniTuple(low, 2)
    return pair(low, high), lambda context, builder, _, args: context.make_tuple(
        builder, pair, [pick(builder, lanes, args[0], args[1]) for lanes in (_EVEN, _ODD)]
    )


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """Undo `unzip`."""
    pair, lanes = types.UniTuple(even, 2), [at // 2 + at % 2 * LANES for at in range(2 * LANES)]
    return pair(even, odd), lambda context, builder, _, args: context.make_tuple(
        builder, pair, [pick(builder, half, args[0], args[1]) for half in (lanes[:LANES], lanes[LANES:])]
    )


@intrinsic
def row_sums(typing_context: Any, array: Any, at: Any) -> Any:
    """Return the sum of each of 16 consecutive vectors, for far less than 16 calls of `lane_sum`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        starts = [builder.add(args[1], args[1].type(row * LANES)) for row in range(LANES)]
        rows = [emit_load(context, builder, array, args[0], start) for start in starts]
        while len(rows) > 1:
            rows = [
                builder.fadd(pick(builder, _EVEN, a, b), pick(builder, _ODD, a, b))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    return vector_of(array)(array, types.intp), generate


@intrinsic
def first_lane(typing_context: Any, mask: Any) -> Any:
    """Return the first lane that a mask holds, or `LANES`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = builder.cttz(builder.bitcast(args[0], ir.IntType(LANES)), ir.IntType(1)(0))
        return builder.zext(zeros, context.get_value_type(types.intp))

    return types.intp(mask), generate


@intrinsic
def lane_bits(typing_context: Any, mask: Any) -> Any:
    """Return a mask as an integer, with lane 0 in its lowest bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def prefetch(typing_context: Any, array: Any, at: Any) -> Any:
    """Start to fetch the cache line of `array[at]`, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        operands = [builder.bitcast(address, cgutils.voidptr_t), _I32(0), _I32(3), _I32(1)]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), operands)

    return types.none(array, types.intp), generate
