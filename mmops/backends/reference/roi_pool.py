from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import recomputed, summed_dtype
from mmops.backends.reference._pooling import pool_by_counts


@backend.kernel("roi_pool")
def roi_pool(input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float) -> Tensor:
    images, channels, height, width = input.shape
    shape = (len(rois), *output_size)
    starts = rois[:, 1:3] * spatial_scale
    extents = (rois[:, 3:] + 1) * spatial_scale - starts
    valid = (rois[:, 0] >= 0) & (rois[:, 0] < images) & extents.isfinite().all(1)
    filled = (valid & (extents > 0).all(1))[:, None]
    starts, extents = starts.where(filled, 0), extents.where(filled, 0)
    top, rows = (each[:, :, None] for each in _spans(starts[:, 1:], extents[:, 1:], output_size[0], height))
    left, columns = (each[:, None] for each in _spans(starts[:, :1], extents[:, :1], output_size[1], width))
    corner = ((rois[:, 0].where(valid, 0).long()[:, None, None] * height + top) * width + left).flatten()
    pixels = input.permute(0, 2, 3, 1).reshape(-1, channels).to(summed_dtype(input))

    def pool(bins: Tensor, rows: int, columns: int) -> Tensor:
        down, across = (torch.arange(count, device=rois.device) for count in (rows, columns))
        return recomputed(_largest, pixels, corner[bins, None] + (down[:, None] * width + across).flatten())

    pooled = pool_by_counts(pool, rows.expand(shape).flatten(), columns.expand(shape).flatten(), pixels)
    pooled = pooled.view(*shape, channels).where(valid[:, None, None, None], torch.nan)
    return pooled.permute(0, 3, 1, 2).to(input.dtype)


def _spans(start: Tensor, extent: Tensor, bins: int, length: int) -> tuple[Tensor, Tensor]:
    """Return each bin's first pixel and count of pixels, along one axis."""
    size = extent / extent.new_full((1,), bins)
    edges = torch.arange(bins + 1, device=start.device, dtype=start.dtype) * size + start
    first = edges[:, :-1].floor().clamp(0, length).long()
    return first, edges[:, 1:].ceil().clamp(0, length).long() - first


def _largest(pixels: Tensor, at: Tensor) -> Tensor:
    return pixels.index_select(0, at.flatten()).view(*at.shape, -1).max(1).values
