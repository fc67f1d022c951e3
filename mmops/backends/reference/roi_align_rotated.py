from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype
from mmops.backends.reference._pooling import sample_clamped


class _Side(NamedTuple):
    """Along one side of each bin: `near` samples from number `first` of `grid` can touch the map."""

    start: Tensor
    size: Tensor
    grid: Tensor
    first: Tensor
    near: Tensor

    def position(self, bins: Tensor, sample: Tensor) -> Tensor:
        return self.start[bins] + (self.first[bins] + sample + 0.5) * self.size[bins] / self.grid[bins]


@backend.kernel("roi_align_rotated")
def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    images, channels, height, width = input.shape
    shape = (len(rois), *output_size)
    scaled = torch.cat([rois[:, :1], rois[:, 1:5] * spatial_scale, rois[:, 5:]], dim=1)
    valid = scaled.isfinite().all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < images)
    image, cx, cy, w, h, angle = scaled.where(valid[:, None], 0).unbind(1)
    cx, cy, w, h = (cx - 0.5, cy - 0.5, w, h) if aligned else (cx, cy, w.clamp(min=1), h.clamp(min=1))
    cos, sin = angle.cos(), (-angle if clockwise else angle).sin()

    sides = []
    for axis, extent, along_x, along_y in ((1, h, sin, cos), (2, w, cos, -sin)):
        middle = ((width - 1) / 2 - cx) * along_x + ((height - 1) / 2 - cy) * along_y
        reach = (width + 1) / 2 * along_x.abs() + (height + 1) / 2 * along_y.abs()
        side = _side(extent[:, None], shape[axis], sampling_ratio, middle[:, None], reach[:, None])
        sides.append(_Side(*(part.unsqueeze(3 - axis).expand(shape).flatten() for part in side)))
    down, across = sides

    pixels = input.permute(0, 2, 3, 1).reshape(-1, channels).to(summed_dtype(input))
    counts = down.near * across.near
    ends = counts.cumsum(0)

    def summed(pixels: Tensor, part: slice, first_bin: int, last_bin: int) -> Tensor:
        """Add up, bin by bin, a part of the list of all bins' samples."""
        sample = torch.arange(part.start, part.stop, device=rois.device)
        bins = torch.searchsorted(ends, sample, right=True)
        roi, sample = bins // (shape[1] * shape[2]), sample - (ends[bins] - counts[bins])
        v, u = (
            down.position(bins, sample // across.near[bins]),
            across.position(bins, sample % across.near[bins]),
        )
        y, x = v * cos[roi] - u * sin[roi] + cy[roi], v * sin[roi] + u * cos[roi] + cx[roi]
        values = sample_clamped(pixels, image[roi].long() * (height * width), y, x, (height, width))
        return values.new_zeros(last_bin + 1 - first_bin, channels).index_add(0, bins - first_bin, values)

    pooled = pixels.new_zeros(len(counts), channels)
    # A sample's position and taps take as much memory as about 16 channels.
    for part in chunks(int(ends[-1]), channels + 16):
        first, last = torch.searchsorted(
            ends, ends.new_tensor([part.start, part.stop - 1]), right=True
        ).tolist()
        pooled[first : last + 1] += recomputed(summed, pixels, part, first, last)
    for side in sides:
        pooled = pooled / side.grid.clamp(min=1)[:, None].to(pooled.dtype)
    pooled = pooled.view(*shape, channels).where(valid[:, None, None, None], torch.nan)
    return pooled.permute(0, 3, 1, 2).to(input.dtype)


def _side(extent: Tensor, bins: int, sampling_ratio: int, middle: Tensor, reach: Tensor) -> _Side:
    """Divide a side of each RoI. Along it, from the RoI's centre, the map lies within `reach` of `middle`."""
    size = extent / extent.new_full((1,), bins)  # Some devices multiply by a scalar's reciprocal.
    start = -extent / 2 + torch.arange(bins, device=extent.device, dtype=extent.dtype) * size
    if sampling_ratio:
        grid = torch.full_like(size, sampling_ratio)
        return _Side(start, size, grid, torch.zeros_like(grid), grid.long())
    grid = size.ceil().clamp(min=0)
    step = (size / grid).where(grid > 1, 1)
    first = (((middle - reach - start) / step).floor() - 2).clamp(min=0).minimum(grid)
    last = (((middle + reach - start) / step).ceil() + 2).minimum(grid)
    # Adaptive samples are over half a pixel apart. The cap matters where rounding hides that.
    return _Side(
        start, size, grid, first, (last - first).nan_to_num(0).clamp(min=0).minimum(4 * reach + 10).long()
    )
