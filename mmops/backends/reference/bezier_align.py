from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import Axis, pool_bins


@backend.kernel("bezier_align")
def bezier_align(
    input: Tensor,
    beziers: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    points = (beziers[:, 1:] * spatial_scale).view(-1, 8, 2, 1, 1)
    down, along = (
        torch.arange(bins, device=points.device, dtype=points.dtype) / points.new_full((1,), bins)
        for bins in output_size
    )
    axes = []
    for xy, bins in ((1, output_size[0]), (0, output_size[1])):
        top, bottom = points[:, :4, xy].unbind(1), points[:, 4:, xy].unbind(1)[::-1]
        centre = _cubic(bottom, along) * down[:, None] + _cubic(top, along) * (1 - down[:, None])
        extent = (top[0] - top[3]).abs().maximum((bottom[0] - bottom[3]).abs())
        size = (extent if aligned else extent.clamp(min=1)) / extent.new_full((1,), bins)
        grid = torch.full_like(size, sampling_ratio) if sampling_ratio else size.ceil().clamp(min=1)
        axes.append(Axis(centre - (0.5 if aligned else 0.0) - 0.5 * size, size, grid))
    return pool_bins(input, beziers[:, 0], axes, output_size, sampling_ratio, "avg")


def _cubic(points: Sequence[Tensor], t: Tensor) -> Tensor:
    s = 1 - t
    return (
        s * s * s * points[0] + 3 * t * s * s * points[1] + 3 * t * t * s * points[2] + t * t * t * points[3]
    )
