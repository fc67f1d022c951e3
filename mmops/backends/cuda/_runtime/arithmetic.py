"""Arithmetic that is the same in every float dtype, compiled or interpreted."""

import triton
import triton.language as tl


@triton.jit
def widened(value: tl.tensor) -> tl.tensor:
    """Return a half as float32, and a wider float as it is."""
    if value.dtype.primitive_bitwidth < 32:
        value = value.to(tl.float32)
    return value


@triton.jit
def load_widened(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load floats to compute with, and zeros where masked."""
    return widened(tl.load(pointer, mask, other=0.0))


@triton.jit
def zero_sums(shape: tl.constexpr, features: tl.tensor) -> tl.tensor:
    """Return an accumulator for what `features` points to."""
    return widened(tl.full(shape, 0.0, tl.float32).to(features.dtype.element_ty))


@triton.jit
def scalar_like(option: tl.float64, like: tl.tensor) -> tl.tensor:
    """Round an option once, as torch does. Unless annotated `tl.float64`, it arrives as float32."""
    return tl.full((), option, like.dtype)


@triton.jit
def divided(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide with correct rounding. In float32, `/` may be off by two units, which moves a `ceil`."""
    if dividend.dtype.primitive_bitwidth == 32:
        quotient = tl.div_rn(dividend, divisor.to(tl.float32))
    else:
        quotient = dividend / divisor.to(tl.float64)
    return quotient


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")
