"""CARAFE. A thread has a source pixel, and so loads a feature once for all the outputs that lie in it.

Both gradients are gathered, not added atomically, so they are deterministic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, Launcher, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS, planar

_MOST_PIXELS = 2**30
# Of the `scale ** 2` outputs in a source pixel, a program takes so many.
_SUBPIXELS = tl.constexpr(4)


def _too_large(features: Tensor, masks: Tensor, *_: int) -> str | None:
    pixels = masks.shape[2] * masks.shape[3]
    return f"takes at most {_MOST_PIXELS} pixels in an image, got {pixels}" if pixels > _MOST_PIXELS else None


@backend.kernel("carafe", dtypes=FLOATS, memory_format=BOTH_FORMATS, unsupported=_too_large)
def carafe(features: Tensor, masks: Tensor, kernel_size: int, groups: int, scale: int) -> Tensor:
    (images, channels, height, width), is_planar = features.shape, features.is_contiguous()
    output = torch.empty(
        (images, channels, height * scale, width * scale),
        dtype=features.dtype,
        device=features.device,
        memory_format=torch.contiguous_format if is_planar else torch.channels_last,
    )
    work = _Work(features.shape, kernel_size, groups, scale)
    tile = "carafe_planar" if is_planar else "carafe"
    work.launch(_reassemble, tile, channels // groups, scale**2, (output, features, masks), is_planar)
    return output


@carafe.backward(deterministic=True)
def carafe_backward(
    grad_output: Tensor,
    features: Tensor,
    masks: Tensor,
    kernel_size: int,
    groups: int,
    scale: int,
    *,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    work, grad_output = _Work(features.shape, kernel_size, groups, scale), planar(grad_output)
    grad_features = grad_masks = None
    if needs_grad[0]:
        grad_features = features.new_empty(features.shape)
        tensors = grad_features, grad_output, masks
        work.launch(
            _features_gradient, "carafe_features_backward", features.shape[1] // groups, 1, tensors, scale
        )
    if needs_grad[1]:
        grad_masks = masks.new_empty(masks.shape)
        tensors = grad_masks, grad_output, planar(features)
        work.launch(_masks_gradient, "carafe_masks_backward", kernel_size**2, scale**2, tensors)
    return grad_features, grad_masks


class _Work(NamedTuple):
    shape: Sequence[int]
    kernel_size: int
    groups: int
    scale: int

    def launch(
        self,
        launcher: Launcher,
        tile: str,
        planes: int,
        subpixels: int,
        tensors: Sequence[Tensor],
        *options: int,
    ) -> None:
        """Cover so many planes (channels or taps) of each group, and subpixels of each source pixel."""
        (images, channels, height, width), (pixels, block, warps) = self.shape, TILE_SIZES[tile]
        across = blocks(planes, block) * blocks(subpixels, _SUBPIXELS.value)
        programs = images * self.groups * blocks(height * width, pixels) * across
        sizes = height, width, channels // self.groups, self.groups, self.kernel_size, self.scale
        launcher[programs](*tensors, *sizes, pixels, block, *options, num_warps=warps, **NO_SPILLS)


class _Tile(NamedTuple):
    """Its axes are planes, subpixels and source pixels. `group` runs through all images."""

    group: tl.tensor
    plane: tl.tensor
    subpixel: tl.tensor
    pixel: tl.tensor
    y: tl.tensor
    x: tl.tensor
    real: tl.tensor


@triton.jit
def _own_tile(
    height: tl.int32,
    width: tl.int32,
    planes: tl.tensor,
    subpixels: tl.tensor,
    PIXELS: tl.constexpr,
    PLANES: tl.constexpr,
) -> _Tile:
    """The programs of the same pixels run together, and share the masks or features in the cache."""
    program, plane_blocks = tl.program_id(0), (planes + PLANES - 1) // PLANES
    subpixel_blocks, pixel_blocks = (
        (subpixels + _SUBPIXELS - 1) // _SUBPIXELS,
        tl.cdiv(height * width, PIXELS),
    )
    plane = program % plane_blocks * PLANES + tl.arange(0, PLANES)[:, None, None]
    program //= plane_blocks
    subpixel = program % subpixel_blocks * _SUBPIXELS + tl.arange(0, _SUBPIXELS)[None, :, None]
    program //= subpixel_blocks
    pixel = program % pixel_blocks * PIXELS + tl.arange(0, PIXELS)[None, None, :]
    group = (program // pixel_blocks).to(tl.int64)
    return _Tile(group, plane, subpixel, pixel, pixel // width, pixel % width, pixel < height * width)


@triton.jit
def _output_pixel(
    y: tl.tensor, x: tl.tensor, subpixel: tl.tensor, width: tl.int32, scale: tl.int32
) -> tl.tensor:
    return (y * scale + subpixel // scale) * (width * scale) + x * scale + subpixel % scale


@triton.jit
def _on_map(tile: _Tile, down: tl.tensor, right: tl.tensor, height: tl.int32, width: tl.int32) -> tl.tensor:
    y, x = tile.y + down, tile.x + right
    return tile.real & (y >= 0) & (y < height) & (x >= 0) & (x < width)


@kernel
def _reassemble(
    output: tl.tensor,
    features: tl.tensor,
    masks: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    channels: tl.tensor,
    groups: tl.int32,
    SIZE: tl.constexpr,
    scale: tl.int32,
    PIXELS: tl.constexpr,
    PLANES: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    """`channels` are those of one group.

    With a constant `scale`, Triton would pair the subpixels' loads, and pass masks through shared memory.
    """
    tile = _own_tile(height, width, channels, scale * scale, PIXELS, PLANES)
    area, large_area = (height * width).to(tl.int64), (height * width).to(tl.int64) * (scale * scale)
    target = _output_pixel(tile.y, tile.x, tile.subpixel, width, scale)
    stride = 1 if PLANAR else groups * channels
    if PLANAR:
        features += (tile.group * channels + tile.plane) * area
        output += (tile.group * channels + tile.plane) * large_area
    else:
        features += tile.group // groups * area * stride + tile.group % groups * channels + tile.plane
        output += tile.group // groups * large_area * stride + tile.group % groups * channels + tile.plane
    features += tile.pixel.to(tl.int64) * stride
    masks += tile.group * (SIZE * SIZE) * large_area + target
    real, used = tile.real & (tile.subpixel < scale * scale), tile.plane < channels
    total = zero_sums((PLANES, _SUBPIXELS, PIXELS), features)
    for row in range(SIZE):
        for column in range(SIZE):
            down, right = row - SIZE // 2, column - SIZE // 2
            inside = used & _on_map(tile, down, right, height, width)
            value = load_widened(features + (down * width.to(tl.int64) + right) * stride, inside)
            weight = tl.load(masks + (row * SIZE + column) * large_area, real, other=0.0)
            total = tl.fma(value, weight.to(total.dtype), total)
    tl.store(output + target.to(tl.int64) * stride, total, real & used)


@kernel
def _features_gradient(
    grad_features: tl.tensor,
    grad_output: tl.tensor,
    masks: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    channels: tl.int32,
    groups: tl.int32,
    SIZE: tl.constexpr,
    scale: tl.int32,
    PIXELS: tl.constexpr,
    PLANES: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Visit each output whose window holds the pixel."""
    tile = _own_tile(height, width, channels, 1, PIXELS, PLANES)
    area, large_area = (height * width).to(tl.int64), (height * width).to(tl.int64) * (scale * scale)
    channel, used = tile.group * channels + tile.plane, tile.plane < channels
    grad_output += channel * large_area
    total = zero_sums((PLANES, 1, PIXELS), grad_features)
    for tap in range(SIZE * SIZE):
        down, right = SIZE // 2 - tap // SIZE, SIZE // 2 - tap % SIZE
        inside = _on_map(tile, down, right, height, width)
        weights = masks + (tile.group * (SIZE * SIZE) + tap) * large_area
        corner = _output_pixel(tile.y + down, tile.x + right, 0, width, scale)
        for subpixel in range(SCALE * SCALE):
            source = corner + (subpixel // SCALE * width * SCALE + subpixel % SCALE)
            weight = tl.load(weights + source, inside, other=0.0).to(total.dtype)
            total = tl.fma(load_widened(grad_output + source, inside & used), weight, total)
    tl.store(grad_features + channel * area + tile.pixel, total, tile.real & used)


@kernel
def _masks_gradient(
    grad_masks: tl.tensor,
    grad_output: tl.tensor,
    features: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    channels: tl.int32,
    groups: tl.int32,
    SIZE: tl.constexpr,
    scale: tl.int32,
    PIXELS: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    """The planes are taps, and the sum runs over a group's channels."""
    tile = _own_tile(height, width, SIZE * SIZE, scale * scale, PIXELS, PLANES)
    area, large_area = (height * width).to(tl.int64), (height * width).to(tl.int64) * (scale * scale)
    target = _output_pixel(tile.y, tile.x, tile.subpixel, width, scale)
    real, used = tile.real & (tile.subpixel < scale * scale), tile.plane < SIZE * SIZE
    down, right = tile.plane // SIZE - SIZE // 2, tile.plane % SIZE - SIZE // 2
    inside, source = used & _on_map(tile, down, right, height, width), tile.pixel + down * width + right
    total = zero_sums((PLANES, _SUBPIXELS, PIXELS), features)
    channel = 0
    while channel < channels:
        value = load_widened(features + (tile.group * channels + channel) * area + source, inside)
        upstream = load_widened(grad_output + (tile.group * channels + channel) * large_area + target, real)
        total = tl.fma(value, upstream, total)
        channel += 1
    tl.store(grad_masks + (tile.group * (SIZE * SIZE) + tile.plane) * large_area + target, total, real & used)
