"""Moving between NCHW and NHWC memory.

Most kernels read NHWC, where a pixel's channels are one coalesced load. Torch's copy between the two is
strided on one side; this one turns tiles in shared memory, and can cast on the way.
"""

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.launch import blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

BOTH_FORMATS = (torch.channels_last, torch.contiguous_format)


def channels_last(maps: Tensor) -> Tensor:
    """Return contiguous or channels_last `maps` as channels_last, copying only if they are not."""
    if maps.is_contiguous(memory_format=torch.channels_last):
        return maps
    result = torch.empty_like(maps, memory_format=torch.channels_last)
    _transpose(maps, result, maps.shape[1], maps.shape[2] * maps.shape[3])
    return result


def planar(maps: Tensor) -> Tensor:
    """Return contiguous or channels_last `maps` as contiguous, copying only if they are not."""
    if maps.is_contiguous():
        return maps
    images, channels, height, width = maps.shape
    result = maps.new_empty((images, channels, height, width))
    _transpose(maps, result, height * width, channels)
    return result


def in_format_of(like: Tensor, pixels: Tensor) -> Tensor:
    """Return contiguous `(N, H, W, C)` values as `(N, C, H, W)`, in the dtype and format of `like`."""
    if like.is_contiguous(memory_format=torch.channels_last):
        return pixels.permute(0, 3, 1, 2).to(like.dtype)
    result = torch.empty_like(like, memory_format=torch.contiguous_format)
    _transpose(pixels, result, like.shape[2] * like.shape[3], like.shape[1])
    return result


def _transpose(source: Tensor, target: Tensor, rows: int, columns: int) -> None:
    tile = TILE_SIZES["transpose"]
    programs = source.shape[0] * blocks(rows, tile.rows) * blocks(columns, tile.columns)
    _transpose_matrices[programs](
        source, target, rows, columns, tile.rows, tile.columns, num_warps=tile.warps
    )


@kernel
def _transpose_matrices(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(columns, COLUMNS).to(tl.int32), tl.cdiv(rows, ROWS).to(tl.int32)
    program = tl.program_id(0)
    origin = (program // across // down).to(tl.int64) * rows * columns
    row = (program // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(source + origin + row * columns + column, inside)
    tl.store(target + origin + column * rows + row, tile, inside)
