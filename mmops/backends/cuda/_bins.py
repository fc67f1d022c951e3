"""How the pooling kernels divide their work: a program has a tile of bins by channels.

Bins are numbered through all RoIs, so no tile is padded but the last. Threads lie along the channels.
All tiles of one block of channels run before the next block, whose slice of the maps then has the L2
cache to itself. Offsets are 64-bit wherever channels enter them, which costs one widening multiply.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._launch import FLOATS, blocks
from mmops.backends.cuda._layout import BOTH_FORMATS, in_format_of
from mmops.backends.cuda._math import widened
from mmops.backends.cuda._sums import Sums, largest

BINS = tl.constexpr(16)
CHANNELS = tl.constexpr(64)
_MOST_INDICES = 2**31 - 2**8
_LONGEST_SIDE = 2**24  # Beyond it, float32 has no number for some pixels.


def pooling_kernel(op: str) -> Any:
    """Register a kernel that takes maps, RoIs, any further tensors, and then the output size."""
    return backend.kernel(op, dtypes=FLOATS, memory_format=BOTH_FORMATS, unsupported=_too_large)


def _too_large(input: Tensor, rois: Tensor, *rest: Any) -> str | None:
    images, _, height, width = input.shape
    rows, columns = next(each for each in rest if isinstance(each, tuple | list))
    if max(height, width) > _LONGEST_SIDE:
        return f"takes maps of at most {_LONGEST_SIDE} pixels a side, got {height}x{width}"
    if (most := max(images * height * width, len(rois) * rows * columns)) > _MOST_INDICES:
        return f"takes at most {_MOST_INDICES} pixels or bins for each channel, got {most}"
    return None


def empty_pooled(input: Tensor, rois: Tensor, output_size: Sequence[int]) -> Tensor:
    return torch.empty(
        (len(rois), input.shape[1], *output_size),
        dtype=input.dtype,
        device=input.device,
        memory_format=torch.contiguous_format if input.is_contiguous() else torch.channels_last,
    )


def programs(pooled: Tensor) -> int:
    channels = pooled.shape[1]
    return blocks(pooled.numel() // channels, BINS.value) * blocks(channels, CHANNELS.value)


def sizes(input: Tensor, pooled: Tensor) -> tuple[int, ...]:
    """Return the arguments `images` to `NHWC` that every pooling kernel has."""
    rows, columns = pooled.shape[2:]
    is_nhwc = pooled.is_contiguous(memory_format=torch.channels_last)
    return (*input.shape, len(pooled) * rows * columns, rows, columns, is_nhwc)


def gradient_sums(input: Tensor, grad_output: Tensor, exact: bool) -> Sums:
    """Return NHWC zeros for the maps' gradient. A bin adds no more than its own gradient to a pixel."""
    images, channels, height, width = input.shape
    bound = largest(grad_output) * (grad_output.numel() // channels) if exact else None
    return Sums((images, height, width, channels), input, bound)


def as_gradient_of(input: Tensor, sums: Sums) -> Tensor:
    return in_format_of(input, sums.total())


class Tile(NamedTuple):
    """`channel` is a row, `mask` has the whole shape, and the others are columns."""

    bin: tl.tensor
    real: tl.tensor
    roi: tl.tensor
    row: tl.tensor
    column: tl.tensor
    channel: tl.tensor
    mask: tl.tensor


@triton.jit
def own_tile(channels: tl.tensor, bins: tl.int32, rows: tl.int32, columns: tl.int32) -> Tile:
    tiles = (bins + BINS - 1) // BINS
    bin = tl.program_id(0) % tiles * BINS + tl.arange(0, BINS)[:, None]
    channel = tl.program_id(0) // tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    line = bin // columns
    roi = line // rows
    real = bin < bins
    return Tile(
        bin,
        real,
        roi.to(tl.int64),
        line - roi * rows,
        bin - line * columns,
        channel,
        real & (channel < channels),
    )


@triton.jit
def first_pixel(
    image: tl.tensor, finite: tl.tensor, tile: Tile, images: tl.int32, channels: tl.tensor, pixels: tl.int32
) -> tl.tuple:
    """Return which bins can be pooled, and the offsets of the tile's channels in their image's first pixel."""
    valid = tile.real & finite & (image >= 0) & (image < images)
    number = tl.minimum(tl.where(valid, image, 0.0).to(tl.int32), images - 1)
    return valid, (number * pixels).to(tl.int64) * channels + tile.channel


@triton.jit
def _planar_offsets(tile: Tile, channels: tl.tensor, rows: tl.int32, columns: tl.int32) -> tl.tensor:
    """Return NCHW offsets, transposed, so that neighbouring threads have neighbouring bins."""
    return tl.trans(((tile.roi * channels + tile.channel) * rows + tile.row) * columns + tile.column)


@triton.jit
def store_tile(
    pooled: tl.tensor,
    values: tl.tensor,
    valid: tl.tensor,
    tile: Tile,
    channels: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    NHWC: tl.constexpr,
) -> None:
    values = tl.where(valid, values, float("nan")).to(pooled.dtype.element_ty)
    if NHWC:
        tl.store(pooled + tile.bin.to(tl.int64) * channels + tile.channel, values, tile.mask)
    else:
        tl.store(
            pooled + _planar_offsets(tile, channels, rows, columns), tl.trans(values), tl.trans(tile.mask)
        )


@triton.jit
def load_tile(
    pooled: tl.tensor,
    valid: tl.tensor,
    tile: Tile,
    channels: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    NHWC: tl.constexpr,
) -> tl.tensor:
    """Load the gradient of a tile. That of a bin which is NaN for its coordinates is left out."""
    if NHWC:
        values = tl.load(pooled + tile.bin.to(tl.int64) * channels + tile.channel, tile.mask, other=0.0)
    else:
        offsets = _planar_offsets(tile, channels, rows, columns)
        values = tl.trans(tl.load(pooled + offsets, tl.trans(tile.mask), other=0.0))
    return tl.where(valid, widened(values), 0.0)
