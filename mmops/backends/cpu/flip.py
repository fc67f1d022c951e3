"""Flipping as a copy of bytes, whatever the dtype.

Whatever follows the last flipped axis is one "pixel", and that axis is a line of pixels to reverse. The
axes before it only decide which line is read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.addresses import bytes_at
from mmops.backends.cpu._runtime.jit import Step, kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import run_parts, thread_count
from mmops.backends.cpu._simd import prefetch
from mmops.backends.cpu._simd.byte_runs import BytesEmitter
from mmops.backends.cpu._simd.codegen import (
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Values,
    emit_shuffle,
)

_BLOCK = 64  # Bytes: a cache line.


@intrinsic(prefer_literal=True)
def _reverse_block(
    typer: Typer, dst: Type, dst_at: Type, src: Type, src_at: Type, pixel: Type, count: Type
) -> Lowering:
    """Copy `count` pixels of `pixel` bytes in reverse, by one shuffle. Both are constants."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        target, target_at, source, source_at = args[:4]
        size, pixels = pixel.literal_value, count.literal_value
        block = BytesEmitter(context, builder, src, source).load(source_at, size * pixels)
        lanes = [at * size + byte for at in reversed(range(pixels)) for byte in range(size)]
        BytesEmitter(context, builder, dst, target).store(target_at, emit_shuffle(builder, lanes, block))

    is_constant = isinstance(pixel, types.IntegerLiteral) and isinstance(count, types.IntegerLiteral)
    return (types.none(dst, types.intp, src, types.intp, pixel, count), generate) if is_constant else None


@intrinsic
def _copy(typer: Typer, dst: Type, dst_at: Type, src: Type, src_at: Type, count: Type) -> Lowering:
    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        target, target_at, source, source_at, size = args
        target = BytesEmitter(context, builder, dst, target).address(target_at, size)
        source = BytesEmitter(context, builder, src, source).address(source_at, size)
        cgutils.raw_memcpy(builder, target, source, size, 1)

    return types.none(dst, types.intp, src, types.intp, types.intp), generate


@step
def _copy_long(dst: Array, dst_at: int, src: Array, src_at: int, count: int) -> None:
    """Copy a block or more, while fetching the run before it. On some processors `memcpy` is slower."""
    for start in range(0, count - _BLOCK, _BLOCK):
        prefetch(src, src_at + start - count)
        _reverse_block(dst, dst_at + start, src, src_at + start, _BLOCK, 1)
    _reverse_block(dst, dst_at + count - _BLOCK, src, src_at + count - _BLOCK, _BLOCK, 1)


def _block_reverser(pixel: int, block: int) -> Step:
    @step
    def reverse(dst: Array, dst_at: int, src: Array, src_end: int, count: int, ahead: int) -> None:
        if count < block:
            for at in range(count):
                _reverse_block(dst, dst_at + at * pixel, src, src_end - (at + 1) * pixel, pixel, 1)
            return
        for start in range(0, count, block):
            at = min(start, count - block)  # The last block overlaps the one before.
            for part in range(0, block * pixel, _BLOCK):
                prefetch(src, src_end + at * pixel + part + ahead)
            _reverse_block(dst, dst_at + at * pixel, src, src_end - (at + block) * pixel, pixel, block)

    return reverse


# One to four channels of 8, 16 or 32 bits.
_reverse_1, _reverse_2, _reverse_4, _reverse_8, _reverse_16 = (
    _block_reverser(n, _BLOCK // n) for n in (1, 2, 4, 8, 16)
)
_reverse_3, _reverse_6, _reverse_12 = (_block_reverser(n, 3 * _BLOCK // n) for n in (3, 6, 12))


@step
def _reverse(dst: Array, dst_at: int, src: Array, src_end: int, count: int, pixel: int, ahead: int) -> None:
    """Write the `count` pixels that end at `src_end`, last first. The next line starts `ahead` of there."""
    if pixel == 1:
        _reverse_1(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 2:
        _reverse_2(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 3:
        _reverse_3(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 4:
        _reverse_4(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 6:
        _reverse_6(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 8:
        _reverse_8(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 12:
        _reverse_12(dst, dst_at, src, src_end, count, ahead)
    elif pixel == 16:
        _reverse_16(dst, dst_at, src, src_end, count, ahead)
    elif pixel >= _BLOCK:
        for at in range(count):
            _copy_long(dst, dst_at + at * pixel, src, src_end - (at + 1) * pixel, pixel)
    else:
        for at in range(count):
            _copy(dst, dst_at + at * pixel, src, src_end - (at + 1) * pixel, pixel)


@step
def _source_line(line: int, outer: Array) -> int:
    """Return which line of the input a line of the result comes from."""
    source, stride = 0, 1
    for axis in range(len(outer) - 1, -1, -1):
        size = abs(outer[axis])
        line, at = divmod(line, size)
        source += stride * (size - 1 - at if outer[axis] < 0 else at)
        stride *= size
    return source


@step
def _flip_pixels(at: int, end: int, dst: Array, src: Array, outer: Array, width: int, pixel: int) -> None:
    line, column = divmod(at, width)
    source = _source_line(line, outer)
    while at < end:
        count, following = min(width - column, end - at), _source_line(line + 1, outer)
        src_end = ((source + 1) * width - column) * pixel
        _reverse(dst, at * pixel, src, src_end, count, pixel, following * width * pixel - src_end)
        at, line, column, source = at + count, line + 1, 0, following


@kernel
def _flip(begin: int, end: int, dst: int, src: int, size: int, outer: Array, width: int, pixel: int) -> None:
    """`outer` has the size of each axis before the line's, negated where it is flipped."""
    _flip_pixels(begin, end, bytes_at(dst, size), bytes_at(src, size), outer, width, pixel)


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


@flip.backward(deterministic=True, stand_ins=True)
def flip_backward(grad_output: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    return flip(grad_output, dims)
