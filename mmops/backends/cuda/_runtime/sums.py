"""Adding into a gradient from many programs at once, if need be with the same bits on every run.

Float additions round, so their result depends on the order in which programs happen to run. Integer
additions do not: the exact form adds in 64-bit fixed point.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops import Kernel
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import summed_dtype


class Sums:
    """Zeros to `add_to`. Pass `*sums.tensors` to the kernel, and then read `sums.total()`.

    Args:
        shape: Of the contiguous buffer.
        like: Gives the device and the dtype, which is at least float32.
        bound: Asks for the exact form. A float64 scalar on the device, see `largest`, that the sum of the
            magnitudes of an element's finite terms never exceeds. Terms are cut at 2^-61 of it.
    """

    def __init__(self, shape: Sequence[int], like: Tensor, bound: Tensor | None = None) -> None:
        self.floats = like.new_zeros(shape, dtype=summed_dtype(like))
        self.integers = self.scale = None
        if bound is not None:
            self.integers = like.new_zeros(shape, dtype=torch.int64)
            most = 126 if self.floats.dtype == torch.float32 else 1022
            self.scale = (62 - bound.log2().ceil()).clamp(-most, most).exp2().to(self.floats.dtype)

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.floats, self.integers, self.scale

    def total(self) -> Tensor:
        if self.integers is None or self.scale is None:
            return self.floats
        return self.floats.addcdiv(self.integers, self.scale)


def largest(tensor: Tensor) -> Tensor:
    """Return the largest finite magnitude as a float64 scalar, without waiting for the device."""
    return tensor.nan_to_num(0, 0, 0).abs_().amax().double()


def fast_and_exact(
    forward: Kernel, *, stand_ins: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a backward twice: with the keyword `exact` False, and True for deterministic mode."""

    def register(backward: Callable[..., Any]) -> Callable[..., Any]:
        for exact in (False, True):
            forward.backward(deterministic=exact, stand_ins=stand_ins)(
                functools.partial(backward, exact=exact)
            )
        return backward

    return register


@triton.jit
def add_to(sums: tl.tuple, at: tl.tensor, term: tl.tensor, mask: tl.tensor) -> None:
    """Add `term` at offsets `at` of `sums`, the tuple `(floats, integers, scale)`.

    The additions are relaxed, since Triton's default ordering puts a fence around each.
    """
    if sums[1] is None:
        tl.atomic_add(sums[0] + at, term, mask, sem="relaxed")
    else:
        finite = is_finite(term)
        units = tl.where(finite, term * tl.load(sums[2]), 0.0).to(tl.int64)
        tl.atomic_add(sums[1] + at, units, mask & finite, sem="relaxed")
        # Infinities and NaN add up to the same in any order.
        tl.atomic_add(sums[0] + at, term, mask & ~finite, sem="relaxed")
