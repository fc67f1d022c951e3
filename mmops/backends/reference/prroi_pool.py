from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import recomputed
from mmops.backends.reference._pooling import pixel_rows, pool_by_counts


class _Spans(NamedTuple):
    """Each bin along one axis, and the run of pixels that it reads."""

    start: Tensor
    size: Tensor
    first: Tensor
    pixels: Tensor


@backend.kernel("prroi_pool")
def prroi_pool(features: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float) -> Tensor:
    images, channels, height, width = features.shape
    shape = (len(rois), *output_size)
    starts, extents = rois[:, 1:3] * spatial_scale, (rois[:, 3:] - rois[:, 1:3]) * spatial_scale
    valid = (rois[:, 0] >= 0) & (rois[:, 0] < images) & (starts + extents).isfinite().all(1)
    sizes = extents / extents.new_tensor(output_size[::-1])
    filled = (valid & (sizes > 0).all(1))[:, None]
    # The other RoIs are moved off the map, where they read nothing.
    starts = starts.where(filled, max(height, width) + 1)[:, :, None, None]
    sizes = sizes.where(filled, 1)[:, :, None, None]
    row, column = (torch.arange(bins, device=rois.device, dtype=rois.dtype) for bins in output_size)
    y = _spans(starts[:, 1] + row[:, None] * sizes[:, 1], sizes[:, 1], height, shape)
    x = _spans(starts[:, 0] + column * sizes[:, 0], sizes[:, 0], width, shape)
    image = rois[:, 0].where(valid, 0).long().repeat_interleave(output_size[0] * output_size[1])
    pixels = pixel_rows(features)

    def pool(bins: Tensor, rows: int, columns: int) -> Tensor:
        ys = y.first[bins, None] + torch.arange(rows, device=rois.device)
        xs = x.first[bins, None] + torch.arange(columns, device=rois.device)
        at = (image[bins, None] * height + ys)[:, :, None] * width + xs[:, None]
        weights = _weights(y, bins, ys)[:, :, None] * _weights(x, bins, xs)[:, None]
        return recomputed(_weighted_sums, pixels, at.flatten(1), weights.flatten(1).to(pixels.dtype))

    pooled = pool_by_counts(pool, y.pixels, x.pixels, pixels).view(*shape, channels)
    return pooled.where(valid[:, None, None, None], torch.nan).permute(0, 3, 1, 2).to(features.dtype)


def _spans(start: Tensor, size: Tensor, length: int, shape: Sequence[int]) -> _Spans:
    start, size = start.expand(shape).flatten(), size.expand(shape).flatten()
    first, end = start.floor().clamp(0, length).long(), ((start + size).floor() + 2).clamp(0, length).long()
    return _Spans(start, size, first, end - first)


def _weights(spans: _Spans, bins: Tensor, pixel: Tensor) -> Tensor:
    """Return the bins' means of each pixel's tent, which rises over one cell and falls over the next."""
    start, size = spans.start[bins, None], spans.size[bins, None]
    (before, rise), (after, fall) = _overlap(start, size, pixel - 1), _overlap(start, size, pixel)
    return before * rise + after * (1 - fall)


def _overlap(start: Tensor, size: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the share of a bin that lies from `cell` to `cell + 1`, and that part's middle, from `cell`.

    An edge on a pixel belongs to the cell after it alone, so that its derivative is counted once.
    """
    end = start + size
    starts_inside, ends_inside = start >= cell, end < cell + 1
    low = (start - cell).where(starts_inside, 0)
    length = size.where(starts_inside, start - cell + size).where(ends_inside, 1 - low)
    touches = (start < cell + 1) & (end >= cell)
    # Of a bin within the cell the share is 1, whose derivative is then exactly 0 however small the bin.
    within = starts_inside & ends_inside
    share = length.where(touches, 0) / size.where(touches & ~within, 1)
    return share.where(~within, 1), (low + length / 2).where(touches, 0)


def _weighted_sums(pixels: Tensor, at: Tensor, weights: Tensor) -> Tensor:
    return (pixels.index_select(0, at.flatten()).view(*at.shape, -1) * weights[:, :, None]).sum(1)
