"""Which pixels a bin reads, and with what weights.

Bilinear weights are separable, so a bin is a window of rows x columns with one weight a row and one a column.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.mlu._tiles import CORES, ON_CHIP_BYTES, plan_pooling, spans

_BYTES_A_SAMPLE = 64  # The temporaries of `_taps`.


class Taps(NamedTuple):
    """The rows, or the columns, of some bins' windows. Each field is `(bins, taps)`."""

    pixel: Tensor
    weight: Tensor
    slope: Tensor  # The weight's derivative by the bin's position.
    used: Tensor  # False for padding and for samples off the map, whose pixel is arbitrary.

    def part(self, bins: slice, taps: slice) -> Taps:
        return Taps(*(field[bins, taps] for field in self))


class Wave(NamedTuple):
    """A tile of windows for each core."""

    bins: Tensor
    pixels: Tensor  # Flat, into the rows of an `(N * H * W, C)` map.
    unused: Tensor
    y: Taps
    x: Taps


def outer(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows[:, :, None] * columns[:, None, :]).flatten(1)


class Bins:
    """The bins of all RoIs, numbered in the order of an NHWC result. A last axis of 2 holds x, then y."""

    def __init__(
        self,
        input: Tensor,
        rois: Tensor,
        offset: Tensor | None,
        output_size: Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        *,
        aligned: bool = True,
        gamma: float = 0.0,
    ) -> None:
        images, self.channels, self.height, self.width = input.shape
        self.shape = (len(rois), *output_size)
        self.adaptive = sampling_ratio == 0
        corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
        extent = corners[:, 2:] - corners[:, :2]
        extent = extent if aligned else extent.clamp(min=1)
        # torch_mlu divides by a Python number through its reciprocal, which can move the `ceil`.
        size = extent / rois.new_tensor(output_size[::-1])
        self.reach = (gamma * extent)[:, None, None]

        start = corners[:, None, None, :2]
        if offset is not None:
            start = start + self.reach * offset.permute(0, 2, 3, 1)
        rows, columns = (torch.arange(count, dtype=rois.dtype, device=rois.device) for count in output_size)
        cell = torch.stack(torch.broadcast_tensors(columns, rows[:, None]), dim=2)
        start = start + cell * size[:, None, None]

        sound = (rois[:, 0] >= 0) & (rois[:, 0] < images) & corners.isfinite().all(1)
        self.valid = (start.isfinite().all(3) & sound[:, None, None]).flatten()
        self.start = start.reshape(-1, 2)
        self.size = size.where(sound[:, None] & size.isfinite(), 0)
        self.grid = self.size.ceil().clamp(min=0) if self.adaptive else torch.full_like(size, sampling_ratio)
        self.origin = rois[:, 0].where(sound, 0).int() * (self.height * self.width)

    def waves(self) -> Iterator[Wave]:
        for bins, rois, samples in self._batches():
            start, size, grid = self.start.index_select(0, bins), self.size[rois], self.grid[rois]
            x, y = (
                _taps(start[:, at, None], size[:, at, None], grid[:, at, None], samples[at], length)
                for at, length in enumerate((self.width, self.height))
            )
            if self.adaptive:
                x, y = _merged(x, self.width), _merged(y, self.height)
            yield from self._cut(bins, self.origin[rois], y, x)

    def _batches(self) -> Iterator[tuple[Tensor, Tensor, tuple[int, ...]]]:
        """Yield bins that have as many samples, with their RoIs. These counts alone go to the host."""
        counts = self.grid
        if self.adaptive:  # Such samples are over half a pixel apart, so no more than these meet the map.
            counts = counts.minimum(counts.new_tensor([2 * self.width + 8, 2 * self.height + 8]))
        alike = defaultdict(list)
        for roi, samples in enumerate(counts.int().tolist()):
            if min(samples) > 0:
                alike[tuple(samples)].append(roi)
        each = self.shape[1] * self.shape[2]
        within = torch.arange(each, dtype=torch.int32, device=counts.device)
        for samples, members in alike.items():
            rois = within.new_tensor(members)[:, None]
            bins, rois = (rois * each + within).flatten(), rois.expand(-1, each).flatten()
            step = CORES * max(ON_CHIP_BYTES // (_BYTES_A_SAMPLE * sum(samples)), 1)
            yield from ((bins[part], rois[part], samples) for part in spans(len(bins), step))

    def _cut(self, bins: Tensor, origin: Tensor, y: Taps, x: Taps) -> Iterator[Wave]:
        height, width = y.pixel.shape[1], x.pixel.shape[1]
        tile = plan_pooling(height, width, self.channels)
        valid = self.valid.index_select(0, bins)[:, None]
        y = y._replace(pixel=y.pixel * self.width + origin[:, None], used=y.used & valid)
        for part in spans(len(bins), CORES * tile.bins):
            for rows in (y.part(part, each) for each in spans(height, tile.rows)):
                for columns in (x.part(part, each) for each in spans(width, tile.columns)):
                    pixels = (rows.pixel[:, :, None] + columns.pixel[:, None, :]).flatten()
                    used = (rows.used[:, :, None] & columns.used[:, None, :]).flatten(1)
                    yield Wave(bins[part], pixels, ~used[:, :, None], rows, columns)


def _taps(start: Tensor, size: Tensor, grid: Tensor, samples: int, length: int) -> Taps:
    """Return two taps for each sample: all the lower pixels, then all the upper."""
    number = torch.arange(samples, dtype=start.dtype, device=start.device)
    # A bin that has more samples than were asked for starts with the last two before the map.
    skipped = (((-1 - start) * (grid / size)).floor() - 2).clamp(min=0)
    number = number + skipped.where(grid > samples, 0)
    position = start + (number + 0.5) * size / grid
    used = (position >= -1) & (position <= length) & (number < grid)
    clamped = position.where(used, 0).clamp(0, length - 1)
    low = clamped.floor()
    share = used / grid
    upper = (clamped - low) * share
    slope = share.where((position >= 0) & (position < length - 1), 0)
    pixel = torch.cat([low, low + 1], 1).int().clamp(max=length - 1)
    return Taps(pixel, torch.cat([share - upper, upper], 1), torch.cat([-slope, slope], 1), used.repeat(1, 2))


def _merged(taps: Taps, length: int) -> Taps:
    """Add up the taps of each pixel. Adaptive samples leave no gap, so this about halves each side."""
    first = taps.pixel.masked_fill(~taps.used, length - 1).amin(1, keepdim=True)
    place = (taps.pixel - first).masked_fill(~taps.used, 0)
    span = int(place.max()) + 1
    slots = place + span * torch.arange(len(place), dtype=place.dtype, device=place.device)[:, None]
    fields = torch.stack([taps.weight, taps.slope, taps.used.float()], dim=2).flatten(0, 1)
    sums = fields.new_zeros(len(place) * span, 3).index_add_(0, slots.flatten(), fields)
    weight, slope, uses = sums.view(-1, span, 3).unbind(2)
    pixel = (first + torch.arange(span, dtype=first.dtype, device=first.device)).clamp(max=length - 1)
    return Taps(pixel, weight, slope, uses > 0)
