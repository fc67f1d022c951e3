"""Sampling a chunk of a deformable convolution's column matrix, and spreading its gradient.

A chunk is (positions, groups, taps, channels of a group), so that loads and stores run along channels.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import Launcher, block_for, blocks, index_type, kernel
from mmops.backends.cuda._runtime.sums import add_to
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES, TileSize
from mmops.backends.cuda._runtime.transpose import channels_last

# Large enough for a product that fills a card, and for launches to cost little beside it.
_CHUNK_BYTES = 56 << 20


class Layer(NamedTuple):
    """What stays the same from call to call of one layer."""

    kernel_width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int


class Cells(NamedTuple):
    """A row for each sample of a tile: one position, tap and deform group. Corners run row by row."""

    wanted: tl.tensor
    offset_at: tl.tensor
    mask_at: tl.tensor
    column_at: tl.tensor
    first_channel: tl.tensor
    corners_at: tl.tuple
    on_map: tl.tuple
    near: tl.tensor
    down: tl.tensor
    right: tl.tensor
    scale: tl.tensor


@triton.jit
def _locate(
    pixels: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    chunk: tl.tuple,
    sizes: tl.tuple,
    layer: Layer,
    CHANNELS: tl.constexpr,
    GROUP_IN: tl.constexpr,
    DEFORM_GROUPS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    INDEX: tl.constexpr,
) -> Cells:
    """Find where this program samples. `down` is NaN where an offset is not finite."""
    height, width, out_width, positions = sizes
    sample = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    group, tap, row = sample % DEFORM_GROUPS, sample // DEFORM_GROUPS % TAPS, sample // (DEFORM_GROUPS * TAPS)
    wanted = row < chunk[1]
    image, position = (chunk[0].to(INDEX) + row) // positions, (chunk[0].to(INDEX) + row) % positions
    plane = ((image * DEFORM_GROUPS + group) * TAPS + tap) * positions
    offset_at = 2 * plane + position

    y = (
        position // out_width * layer.stride_y
        + tap // layer.kernel_width * layer.dilation_y
        - layer.padding_y
    )
    x = position % out_width * layer.stride_x + tap % layer.kernel_width * layer.dilation_x - layer.padding_x
    y = y.to(offset.dtype.element_ty) + tl.load(offset + offset_at, wanted, other=0.0)
    x = x.to(offset.dtype.element_ty) + tl.load(offset + offset_at + positions, wanted, other=0.0)
    near = wanted & (y > -1) & (y < height) & (x > -1) & (x < width)
    top, left = tl.floor(tl.where(near, y, 0.0)), tl.floor(tl.where(near, x, 0.0))
    zeros = zero_sums((ROWS, 1), pixels)
    down = tl.where(near, y - top, (y - y) + (x - x)).to(zeros.dtype)
    right = tl.where(near, x - left, 0.0).to(zeros.dtype)
    scale = zeros + 1 if mask is None else tl.load(mask + plane + position, wanted, other=0.0).to(zeros.dtype)

    top, left = top.to(INDEX), left.to(INDEX)
    upper, lower = near & (top >= 0), near & (top + 1 < height)
    at, line = ((image * height + top) * width + left) * CHANNELS, width.to(INDEX) * CHANNELS
    return Cells(
        wanted,
        offset_at,
        plane + position,
        row * (TAPS * CHANNELS) + tap * GROUP_IN,
        group * (CHANNELS // DEFORM_GROUPS),
        (at, at + CHANNELS, at + line, at + line + CHANNELS),
        (upper & (left >= 0), upper & (left + 1 < width), lower & (left >= 0), lower & (left + 1 < width)),
        near,
        down,
        right,
        scale,
    )


@triton.jit
def _corner_weights(cells: Cells) -> tl.tuple:
    upper, lower = (1 - cells.down) * cells.scale, cells.down * cells.scale
    return upper * (1 - cells.right), upper * cells.right, lower * (1 - cells.right), lower * cells.right


@triton.jit
def _column_of(
    cells: Cells, channel: tl.tensor, CHANNELS: tl.constexpr, GROUP_IN: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    at = cells.column_at + channel
    if GROUP_IN != CHANNELS:
        at += channel // GROUP_IN * ((TAPS - 1) * GROUP_IN)
    return at


@kernel
def _sample_columns(
    columns: tl.tensor,
    pixels: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    start: tl.int64,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_width: tl.int32,
    positions: tl.int32,
    layer: Layer,
    CHANNELS: tl.constexpr,
    GROUP_IN: tl.constexpr,
    DEFORM_GROUPS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    chunk, sizes = (start, count), (height, width, out_width, positions)
    cells = _locate(
        pixels, offset, mask, chunk, sizes, layer, CHANNELS, GROUP_IN, DEFORM_GROUPS, TAPS, ROWS, INDEX
    )
    weights = _corner_weights(cells)
    for first in range(0, CHANNELS // DEFORM_GROUPS, LANES):
        lane = first + tl.arange(0, LANES)[None, :]
        channel, used = cells.first_channel + lane, lane < CHANNELS // DEFORM_GROUPS
        total = zero_sums((ROWS, LANES), pixels)
        for corner in tl.static_range(4):
            value = load_widened(pixels + (cells.corners_at[corner] + channel), cells.on_map[corner] & used)
            total = tl.fma(value, weights[corner], total)
        tl.store(columns + _column_of(cells, channel, CHANNELS, GROUP_IN, TAPS), total, cells.wanted & used)


@kernel
def _spread_columns(
    grad_columns: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    unit: tl.tensor,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    pixels: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    start: tl.int64,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_width: tl.int32,
    positions: tl.int32,
    layer: Layer,
    CHANNELS: tl.constexpr,
    GROUP_IN: tl.constexpr,
    DEFORM_GROUPS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A program sees all channels of its samples, so only the input's gradient needs atomics."""
    chunk, sizes = (start, count), (height, width, out_width, positions)
    cells = _locate(
        pixels, offset, mask, chunk, sizes, layer, CHANNELS, GROUP_IN, DEFORM_GROUPS, TAPS, ROWS, INDEX
    )
    weights = _corner_weights(cells)
    zeros = zero_sums((ROWS, LANES), pixels)
    a, b, c, d = zeros, zeros, zeros, zeros  # Each corner's products with the gradient.
    for first in range(0, CHANNELS // DEFORM_GROUPS, LANES):
        lane = first + tl.arange(0, LANES)[None, :]
        channel, used = cells.first_channel + lane, lane < CHANNELS // DEFORM_GROUPS
        grad = load_widened(
            grad_columns + _column_of(cells, channel, CHANNELS, GROUP_IN, TAPS), cells.near & used
        )
        a = tl.fma(load_widened(pixels + (cells.corners_at[0] + channel), cells.on_map[0] & used), grad, a)
        b = tl.fma(load_widened(pixels + (cells.corners_at[1] + channel), cells.on_map[1] & used), grad, b)
        c = tl.fma(load_widened(pixels + (cells.corners_at[2] + channel), cells.on_map[2] & used), grad, c)
        d = tl.fma(load_widened(pixels + (cells.corners_at[3] + channel), cells.on_map[3] & used), grad, d)
        for corner in tl.static_range(4):
            # Offsets start at zero, where three corners of four have no weight.
            adds = cells.on_map[corner] & (weights[corner] != 0) & used
            add_to((floats, integers, unit), cells.corners_at[corner] + channel, grad * weights[corner], adds)
    upper, lower = a * (1 - cells.right) + b * cells.right, c * (1 - cells.right) + d * cells.right
    by_y = tl.sum(lower - upper, 1, keep_dims=True) * cells.scale
    by_x = tl.sum((b - a) * (1 - cells.down) + (d - c) * cells.down, 1, keep_dims=True) * cells.scale
    tl.store(grad_offset + cells.offset_at, tl.where(cells.near, by_y, 0.0), cells.wanted)
    tl.store(grad_offset + cells.offset_at + positions, tl.where(cells.near, by_x, 0.0), cells.wanted)
    if mask is not None:
        by_mask = tl.sum(upper * (1 - cells.down) + lower * cells.down, 1, keep_dims=True)
        tl.store(grad_mask + cells.mask_at, by_mask, cells.wanted)


class Columns:
    """The column matrix of one call, a chunk at a time. Its `filters` are (groups, outputs, columns)."""

    def __init__(
        self, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *options: Any
    ) -> None:
        stride, padding, dilation, self.groups, deform_groups = options
        (images, channels, height, width), (_, _, out_height, out_width) = input.shape, offset.shape
        outputs, group_in, kernel_height, kernel_width = weight.shape
        self.positions, self.taps = out_height * out_width, kernel_height * kernel_width
        self.filters = weight.permute(0, 2, 3, 1).reshape(
            self.groups, outputs // self.groups, self.taps * group_in
        )
        self._rows, self._samples_each = images * self.positions, self.taps * deform_groups
        self._lanes = channels // deform_groups
        self._largest = max(input.numel(), offset.numel())
        layer = Layer(kernel_width, *stride, *padding, *dilation)
        self._tensors = channels_last(input), offset, mask
        self._sizes = (
            height,
            width,
            out_width,
            self.positions,
            layer,
            channels,
            group_in,
            deform_groups,
            self.taps,
        )

    def chunks(self, pixels: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each chunk's first position, a buffer for its columns, and its part of NHWC `pixels`.

        Both are (groups, positions, the rest).
        """
        groups, outputs, depth = self.filters.shape
        longest = max(_CHUNK_BYTES // (groups * depth * dtype.itemsize), 1)
        length = blocks(self._rows, blocks(self._rows, longest))
        columns = pixels.new_empty_strided((groups, length, depth), (depth, groups * depth, 1), dtype=dtype)
        for start in range(0, self._rows, length):
            count, first = min(length, self._rows - start), pixels.storage_offset() + start * groups * outputs
            part = pixels.as_strided((groups, count, outputs), (outputs, groups * outputs, 1), first)
            yield start, columns if count == length else columns[:, :count], part

    def sample(self, columns: Tensor, start: int) -> None:
        self._launch(_sample_columns, TILE_SIZES["deform_conv"], columns, start)

    def spread(self, grad_columns: Tensor, start: int, *gradients: Tensor | None) -> None:
        self._launch(_spread_columns, TILE_SIZES["deform_conv_backward"], grad_columns, start, *gradients)

    def _launch(
        self, launcher: Launcher, tile: TileSize, columns: Tensor, start: int, *results: Tensor | None
    ) -> None:
        count, lanes = columns.shape[1], block_for(self._lanes, tile.columns)
        rows = min(tile.rows * tile.columns // lanes, 32 * tile.warps)
        tiling = (rows, lanes, index_type(self._largest, columns.numel()))
        launcher[blocks(count * self._samples_each, rows)](
            columns, *results, *self._tensors, start, count, *self._sizes, *tiling, num_warps=tile.warps
        )
