"""Flipping as a copy of bytes, whatever the dtype.

Whatever follows the last flipped axis is one "pixel", and that axis is a line of pixels to reverse. The
axes before it only decide which line is read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import run_parts, thread_count
from mmops.backends.cpu._simd import byte_runs
from mmops.backends.cpu._simd.lanes import prefetch
from mmops.backends.cpu._simd.vectors import pick

_BLOCK = 64  # Bytes: a cache line.


@intrinsic(prefer_literal=True)
def _reverse_block(
    typing_context: Any, to: Any, to_at: Any, of: Any, of_at: Any, pixel: Any, count: Any
) -> Any:
    """Copy `count` pixels in reverse, by one shuffle. `pixel` and `count` are constants."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size, pixels = pixel.literal_value, count.literal_value
        block = byte_runs.load(context, builder, of, args[2], args[3], size * pixels)
        lanes = [at * size + byte for at in reversed(range(pixels)) for byte in range(size)]
        byte_runs.store(context, builder, to, args[0], args[1], pick(builder, lanes, block))

    is_constant = isinstance(pixel, types.IntegerLiteral) and isinstance(count, types.IntegerLiteral)
    return (types.none(to, types.intp, of, types.intp, pixel, count), generate) if is_constant else None


@intrinsic
def _copy(typing_context: Any, to: Any, to_at: Any, of: Any, of_at: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = byte_runs.address(context, builder, to, args[0], args[1], args[4])
        source = byte_runs.address(context, builder, of, args[2], args[3], args[4])
        cgutils.raw_memcpy(builder, target, source, args[4], 1)

    return types.none(to, types.intp, of, types.intp, types.intp), generate


@step
def _copy_long(to: Array, to_at: int, of: Array, of_at: int, count: int) -> None:
    """Copy a block or more, while fetching the run before it. On some processors `memcpy` is slower."""
    for start in range(0, count - _BLOCK, _BLOCK):
        prefetch(of, of_at + start - count)
        _reverse_block(to, to_at + start, of, of_at + start, _BLOCK, 1)
    _reverse_block(to, to_at + count - _BLOCK, of, of_at + count - _BLOCK, _BLOCK, 1)


def _block_reverser(pixel: int, block: int) -> Any:
    @step
    def reverse(to: Array, to_at: int, of: Array, of_end: int, count: int, ahead: int) -> None:
        if count < block:
            for at in range(count):
                _reverse_block(to, to_at + at * pixel, of, of_end - (at + 1) * pixel, pixel, 1)
            return
        for start in range(0, count, block):
            at = min(start, count - block)  # The last block overlaps the one before.
            for part in range(0, block * pixel, _BLOCK):
                prefetch(of, of_end + at * pixel + part + ahead)
            _reverse_block(to, to_at + at * pixel, of, of_end - (at + block) * pixel, pixel, block)

    return reverse


# One to four channels of 8, 16 or 32 bits.
_reverse_1, _reverse_2, _reverse_4, _reverse_8, _reverse_16 = (
    _block_reverser(n, _BLOCK // n) for n in (1, 2, 4, 8, 16)
)
_reverse_3, _reverse_6, _reverse_12 = (_block_reverser(n, 3 * _BLOCK // n) for n in (3, 6, 12))


@step
def _reverse(to: Array, to_at: int, of: Array, of_end: int, count: int, pixel: int, ahead: int) -> None:
    """Write the `count` pixels that end at `of_end`, last first. The next line starts `ahead` of there."""
    if pixel == 1:
        _reverse_1(to, to_at, of, of_end, count, ahead)
    elif pixel == 2:
        _reverse_2(to, to_at, of, of_end, count, ahead)
    elif pixel == 3:
        _reverse_3(to, to_at, of, of_end, count, ahead)
    elif pixel == 4:
        _reverse_4(to, to_at, of, of_end, count, ahead)
    elif pixel == 6:
        _reverse_6(to, to_at, of, of_end, count, ahead)
    elif pixel == 8:
        _reverse_8(to, to_at, of, of_end, count, ahead)
    elif pixel == 12:
        _reverse_12(to, to_at, of, of_end, count, ahead)
    elif pixel == 16:
        _reverse_16(to, to_at, of, of_end, count, ahead)
    elif pixel >= _BLOCK:
        for at in range(count):
            _copy_long(to, to_at + at * pixel, of, of_end - (at + 1) * pixel, pixel)
    else:
        for at in range(count):
            _copy(to, to_at + at * pixel, of, of_end - (at + 1) * pixel, pixel)


@step
def _source_line(line: int, outer: Array) -> int:
    source, stride = 0, 1
    for axis in range(len(outer) - 1, -1, -1):
        size = abs(outer[axis])
        line, at = divmod(line, size)
        source += stride * (size - 1 - at if outer[axis] < 0 else at)
        stride *= size
    return source


@step
def _flip_pixels(at: int, end: int, to: Array, of: Array, outer: Array, width: int, pixel: int) -> None:
    line, column = divmod(at, width)
    source = _source_line(line, outer)
    while at < end:
        count, following = min(width - column, end - at), _source_line(line + 1, outer)
        of_end = ((source + 1) * width - column) * pixel
        _reverse(to, at * pixel, of, of_end, count, pixel, following * width * pixel - of_end)
        at, line, column, source = at + count, line + 1, 0, following


@kernel
def _flip(begin: int, end: int, to: int, of: int, size: int, outer: Array, width: int, pixel: int) -> None:
    """`outer` has the size of each axis before the line's, negated where it is flipped."""
    _flip_pixels(begin, end, byte_runs.array_at(to, size), byte_runs.array_at(of, size), outer, width, pixel)


@backend.kernel("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    shape = x.shape
    result = memory.empty(shape, x.dtype)
    flipped = [dim % len(shape) for dim in dims if shape[dim] > 1]
    if not flipped:
        return result.copy_(x)
    last = max(flipped)
    outer = np.array([-shape[dim] if dim in flipped else shape[dim] for dim in range(last)], np.int64)
    pixel = math.prod(shape[last + 1 :]) * x.element_size()
    size = x.nbytes
    addresses = result.data_ptr(), x.data_ptr()
    run_parts(_flip, thread_count(size), size // pixel, *addresses, size, outer, shape[last], pixel)
    return result


@flip.backward(deterministic=True)
def flip_backward(grad_output: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(grad_output, dims)
