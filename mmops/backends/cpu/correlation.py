"""Correlation, a row at a time with a pixel to each lane.

Maps are packed as `(N, H, C, W)` with zeros around them. The channels of one row are then adjacent, where
whole planes apart they would compete for a few sets of the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, fma, load, load_first, splat, store_first, whole_vectors


class _Sizes(NamedTuple):
    images: int
    channels: int
    height: int
    width: int
    reach: int
    step_y: int
    step_x: int
    pitch: int  # Floats in a packed row of one channel.


def _describe(maps: Tensor, reach: int, steps: Sequence[int]) -> tuple[_Sizes, int]:
    """Also return the number of threads."""
    images, channels, height, width = maps.shape
    pitch = -(-width // LANES) * LANES + 2 * reach * steps[1]
    threads = thread_count(maps.numel() * (2 * reach + 1) ** 2)
    return _Sizes(images, channels, height, width, reach, steps[0], steps[1], pitch), threads


def _packed(maps: Tensor, sizes: _Sizes, threads: int) -> Array:
    rows = sizes.images * (sizes.height + 2 * sizes.reach * sizes.step_y)
    packed = flat(memory.empty((rows, sizes.channels, sizes.pitch), maps.dtype, kept_from=1 << 18))
    run_tasks(_pack, threads, flat(maps), packed, sizes)
    return packed


@backend.kernel("correlation", dtypes=memory.WIDE_DTYPES)
def correlation(input1: Tensor, input2: Tensor, reach: int, steps: Sequence[int]) -> Tensor:
    sizes, threads = _describe(input1, reach, steps)
    shape = (sizes.images, 2 * reach + 1, 2 * reach + 1, sizes.height, sizes.width)
    volume = memory.empty(shape, input1.dtype, kept_from=1 << 18)
    run_tasks(_correlate, threads, flat(input1), _packed(input2, sizes, threads), flat(volume), sizes)
    return volume


@correlation.backward(deterministic=True)
def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    reach: int,
    steps: Sequence[int],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    sizes, threads = _describe(input1, reach, steps)

    def gradient(other: Tensor, of_second: bool) -> Tensor:
        result, packed = (
            memory.empty(other.shape, other.dtype, kept_from=1 << 18),
            _packed(other, sizes, threads),
        )
        run_tasks(_weigh_neighbours, threads, flat(grad_output), packed, flat(result), of_second, sizes)
        return result

    return [
        gradient(input2, False) if needs_grad[0] else None,
        gradient(input1, True) if needs_grad[1] else None,
    ]


@step
def _copy(target: Array, to: int, source: Array, at: int, count: int) -> None:
    for x in range(0, count, LANES):
        store_first(target, to + x, load_first(source, at + x, count - x), count - x)


@step
def _copy_row(target: Array, to: int, pitch: int, maps: Array, image: int, y: int, sizes: _Sizes) -> None:
    for channel in range(sizes.channels):
        at = ((image * sizes.channels + channel) * sizes.height + y) * sizes.width
        _copy(target, to + channel * pitch, maps, at, sizes.width)


@step
def _packed_row(image: int, y: int, sizes: _Sizes) -> int:
    """Return where a row starts. `y` counts from the top of the padding."""
    return (image * (sizes.height + 2 * sizes.reach * sizes.step_y) + y) * sizes.channels * sizes.pitch


@kernel
def _pack(queue: Array, maps: Array, packed: Array, sizes: _Sizes) -> None:
    top = sizes.reach * sizes.step_y
    rows = sizes.height + 2 * top
    task = take(queue)
    while task < sizes.images * rows:
        image, y = task // rows, task % rows
        start = _packed_row(image, y, sizes)
        clear(packed[start : start + sizes.channels * sizes.pitch])
        if top <= y < top + sizes.height:
            _copy_row(packed, start + sizes.reach * sizes.step_x, sizes.pitch, maps, image, y - top, sizes)
        task = take(queue)


@kernel
def _correlate(queue: Array, first: Array, second: Array, volume: Array, sizes: _Sizes) -> None:
    side, width, plane = 2 * sizes.reach + 1, sizes.width, sizes.height * sizes.width
    pitch = whole_vectors(width)
    row = scratch(first, sizes.channels * pitch)
    clear(row)
    task = take(queue)
    while task < sizes.images * sizes.height:
        image, y = task // sizes.height, task % sizes.height
        _copy_row(row, 0, pitch, first, image, y, sizes)
        for i in range(side):
            start, target = _packed_row(image, y + i * sizes.step_y, sizes), (image * side + i) * side * plane
            for x in range(0, width, LANES):
                # Three displacements share each load of the first map. Past the last, it is repeated.
                for j0 in range(0, side, 3):
                    j1, j2 = min(j0 + 1, side - 1), min(j0 + 2, side - 1)
                    s0 = s1 = s2 = splat(first, 0)
                    for channel in range(sizes.channels):
                        own, at = load(row, channel * pitch + x), start + channel * sizes.pitch + x
                        s0 = fma(own, load(second, at + j0 * sizes.step_x), s0)
                        s1 = fma(own, load(second, at + j1 * sizes.step_x), s1)
                        s2 = fma(own, load(second, at + j2 * sizes.step_x), s2)
                    store_first(volume, target + j0 * plane + y * width + x, s0, width - x)
                    store_first(volume, target + j1 * plane + y * width + x, s1, width - x)
                    store_first(volume, target + j2 * plane + y * width + x, s2, width - x)
        task = take(queue)


@kernel
def _weigh_neighbours(
    queue: Array, upstream: Array, other: Array, result: Array, of_second: bool, sizes: _Sizes
) -> None:
    """Sum the other map's pixels around each place, each times the gradient of their product."""
    side, width, last = 2 * sizes.reach + 1, sizes.width, sizes.channels - 1
    pitch, plane = whole_vectors(width), sizes.height * width
    weights = scratch(other, side * side * pitch)
    task = take(queue)
    while task < sizes.images * sizes.height:
        image, y = task // sizes.height, task % sizes.height
        _gather_weights(weights, upstream, image, y, of_second, sizes)
        target = image * sizes.channels * plane + y * width
        for x in range(0, width, LANES):
            # Four channels share each load of a weight. Past the last, it is repeated.
            for c0 in range(0, sizes.channels, 4):
                c1, c2, c3 = min(c0 + 1, last), min(c0 + 2, last), min(c0 + 3, last)
                s0 = s1 = s2 = s3 = splat(other, 0)
                for i in range(side):
                    start = _packed_row(image, y + i * sizes.step_y, sizes) + x
                    for j in range(side):
                        weight, at = load(weights, (i * side + j) * pitch + x), start + j * sizes.step_x
                        s0 = fma(weight, load(other, at + c0 * sizes.pitch), s0)
                        s1 = fma(weight, load(other, at + c1 * sizes.pitch), s1)
                        s2 = fma(weight, load(other, at + c2 * sizes.pitch), s2)
                        s3 = fma(weight, load(other, at + c3 * sizes.pitch), s3)
                store_first(result, target + c0 * plane + x, s0, width - x)
                store_first(result, target + c1 * plane + x, s1, width - x)
                store_first(result, target + c2 * plane + x, s2, width - x)
                store_first(result, target + c3 * plane + x, s3, width - x)
        task = take(queue)


@step
def _gather_weights(
    weights: Array, upstream: Array, image: int, y: int, of_second: bool, sizes: _Sizes
) -> None:
    """The second map's pixel met its neighbour in the opposite plane, at that neighbour's place."""
    side, pitch = 2 * sizes.reach + 1, whole_vectors(sizes.width)
    clear(weights)
    for number in range(side * side):
        plane, row, shift = number, y, 0
        if of_second:
            plane, row = side * side - 1 - number, y + (number // side - sizes.reach) * sizes.step_y
            shift = (number % side - sizes.reach) * sizes.step_x
        if 0 <= row < sizes.height:
            at = ((image * side * side + plane) * sizes.height + row) * sizes.width + max(shift, 0)
            _copy(weights, number * pitch + max(-shift, 0), upstream, at, sizes.width - abs(shift))
