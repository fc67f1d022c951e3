"""Correlation on NCHW as it lies, with neighbouring pixels in neighbouring lanes and no atomics."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, index_type, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("correlation", dtypes=FLOATS)
def correlation(input1: Tensor, input2: Tensor, reach: int, steps: Sequence[int]) -> Tensor:
    (images, channels, height, width), side = input1.shape, 2 * reach + 1
    volume = input1.new_empty((images, side, side, height, width))
    pixels, planes, warps = TILE_SIZES["correlation"]
    programs = images * blocks(height * width, pixels) * blocks(side * side, planes)
    index = index_type(input1.numel(), volume.numel())
    _correlate[programs](
        input1, input2, volume, channels, height, width, reach, *steps, index, pixels, planes, num_warps=warps
    )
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
    images, *sizes = input1.shape
    pixels, channels, warps = TILE_SIZES["correlation_backward"]
    programs = images * blocks(sizes[1] * sizes[2], pixels) * blocks(sizes[0], channels)
    index = index_type(input1.numel(), grad_output.numel())

    def gradient(other: Tensor, direction: int) -> Tensor:
        result = other.new_empty(other.shape)
        _weigh_neighbours[programs](
            grad_output,
            other,
            result,
            *sizes,
            reach,
            *steps,
            direction,
            index,
            pixels,
            channels,
            num_warps=warps,
        )
        return result

    return [gradient(input2, 1) if needs_grad[0] else None, gradient(input1, -1) if needs_grad[1] else None]


@kernel
def _correlate(
    first: tl.tensor,
    second: tl.tensor,
    volume: tl.tensor,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    reach: tl.int32,
    step_y: tl.int32,
    step_x: tl.int32,
    INDEX: tl.constexpr,
    PIXELS: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    side, area, program = 2 * reach + 1, height.to(INDEX) * width, tl.program_id(0).to(INDEX)
    groups, runs = tl.cdiv(side * side, PLANES), tl.cdiv(area, PIXELS)
    image, plane = program // groups // runs, program % groups * PLANES + tl.arange(0, PLANES)[:, None]
    pixel = program // groups % runs * PIXELS + tl.arange(0, PIXELS)[None, :]
    y, x = pixel // width + (plane // side - reach) * step_y, pixel % width + (plane % side - reach) * step_x
    wanted = (pixel < area) & (plane < side * side)
    meets = wanted & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    sums, channel = zero_sums((PLANES, PIXELS), first), 0
    while channel < channels:
        start = (image * channels + channel) * area
        own = tl.broadcast_to(load_widened(first + start + pixel, pixel < area), (PLANES, PIXELS))
        sums = tl.fma(own, load_widened(second + start + y * width + x, meets), sums)
        channel += 1
    tl.store(volume + (image * side * side + plane) * area + pixel, sums.to(volume.dtype.element_ty), wanted)


@kernel
def _weigh_neighbours(
    upstream: tl.tensor,
    other: tl.tensor,
    result: tl.tensor,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    reach: tl.int32,
    step_y: tl.int32,
    step_x: tl.int32,
    direction: tl.int32,
    INDEX: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`direction` is 1 for the first map's gradient. With -1, the product lies at the neighbour's place."""
    side, area, program = 2 * reach + 1, height.to(INDEX) * width, tl.program_id(0).to(INDEX)
    groups, runs = tl.cdiv(channels, CHANNELS), tl.cdiv(area, PIXELS)
    image, channel = program // groups // runs, program % groups * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    pixel = program // groups % runs * PIXELS + tl.arange(0, PIXELS)[None, :]
    row, column, start = pixel // width, pixel % width, (image * channels + channel) * area
    sums, plane = zero_sums((CHANNELS, PIXELS), other), 0
    while plane < side * side:
        y = row + direction * (plane // side - reach) * step_y
        x = column + direction * (plane % side - reach) * step_x
        meets = (pixel < area) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        place = tl.where(direction > 0, pixel, y * width + x)
        weight = load_widened(upstream + (image * side * side + plane) * area + place, meets)
        values = load_widened(other + start + y * width + x, meets & (channel < channels))
        sums = tl.fma(tl.broadcast_to(weight, (CHANNELS, PIXELS)), values, sums)
        plane += 1
    tl.store(result + start + pixel, sums.to(result.dtype.element_ty), (pixel < area) & (channel < channels))
