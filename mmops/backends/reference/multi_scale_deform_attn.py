import math

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype


@backend.kernel("multi_scale_deform_attn")
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    images, length, heads, channels = value.shape
    sizes = shapes.prod(1)
    fits = (shapes >= 0).all() & (sizes.sum() == length) & ((starts >= 0) & (starts <= length - sizes)).all()
    shapes = shapes * fits
    # A row for each image, head and position, then a row of zeros for what falls outside the maps.
    rows = value.to(summed_dtype(value)).transpose(1, 2).reshape(-1, channels)
    rows = torch.cat([rows, rows.new_zeros(1, channels)])
    maps = torch.arange(images * heads, device=value.device).view(images, 1, heads, 1, 1)
    origins = maps * length + starts[:, None]

    parts = chunks(locations.shape[1], weights[:, 0].numel() * channels)
    counts = [part.stop - part.start for part in parts]
    pieces = zip(locations.split(counts, dim=1), weights.split(counts, dim=1), strict=True)
    output = torch.cat([recomputed(_attend, rows, shapes, origins, *piece) for piece in pieces], dim=1)
    return output.masked_fill(~fits, math.nan).flatten(2).to(value.dtype)


def _attend(rows: Tensor, shapes: Tensor, origins: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    height, width = shapes[:, :1], shapes[:, 1:]
    x, y = locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5
    near = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = torch.where(near, x, 0), torch.where(near, y, 0)
    left, top = x.detach().floor(), y.detach().floor()
    samples = rows.new_zeros(())
    for row, row_share in ((top.long(), 1 - (y - top)), (top.long() + 1, y - top)):
        for column, column_share in ((left.long(), 1 - (x - left)), (left.long() + 1, x - left)):
            inside = near & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            at = torch.where(inside, origins + row * width + column, len(rows) - 1)
            corner = rows.index_select(0, at.flatten()).view(*at.shape, -1)
            samples = samples + corner * (row_share * column_share)[..., None]
    diverged = torch.where(locations.isfinite().flatten(3).all(3, keepdim=True), 0, math.nan)
    return (samples * weights[..., None]).sum((3, 4)) + diverged.to(rows.dtype)
