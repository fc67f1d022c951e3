"""Which pixels a bin reads, and with what weights.

Bilinear weights are separable, so a bin is a window of rows x columns with one weight a row and one a column.
The windows' pixels are listed one after another, unpadded, so that the same few calls serve any RoIs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.mlu._limits import CHUNK_ELEMENTS

_TEMPORARIES = 16  # Elements for each sample of `_taps`, and for each entry beside its channels.


class Taps(NamedTuple):
    """Rows, or columns, of windows. Each field has the same shape."""

    pixel: Tensor
    weight: Tensor
    slope: Tensor  # The weight's derivative by the bin's position.
    uses: Tensor  # The samples that read the pixel. With none, its value must reach no result, even if NaN.


class Entries(NamedTuple):
    """The pixels of some bins' windows."""

    bin: Tensor
    pixel: Tensor  # Into the rows of an `(N * H * W, C)` map.
    used: Tensor
    y: Taps
    x: Taps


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
        self.shape, self.sampling_ratio = (len(rois), *output_size), sampling_ratio
        corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
        extent = corners[:, 2:] - corners[:, :2]
        extent = extent if aligned else extent.clamp(min=1)
        # torch_mlu divides by a Python number through its reciprocal, which can move the `ceil`.
        size = (extent / _pair(rois, output_size[1], output_size[0]))[:, None, None]
        self.reach = (gamma * extent)[:, None, None]

        start = corners[:, None, None, :2]
        if offset is not None:
            start = start + self.reach * offset.permute(0, 2, 3, 1)
        rows, columns = (torch.arange(count, dtype=rois.dtype, device=rois.device) for count in output_size)
        start = start + torch.stack(torch.broadcast_tensors(columns, rows[:, None]), dim=2) * size

        sound = (rois[:, 0] >= 0) & (rois[:, 0] < images) & corners.isfinite().all(1)
        valid = (start.isfinite().all(3) & sound[:, None, None])[..., None]
        self.valid = valid.flatten()
        self.start, self.size = (each.where(valid, 0).reshape(-1, 2) for each in (start, size))
        wanted = (
            torch.full_like(self.size, sampling_ratio) if sampling_ratio else self.size.ceil().clamp(min=0)
        )
        self.grid = wanted.where(self.valid[:, None], 0)
        image = rois[:, 0, None, None, None].where(valid, 0).flatten().int()
        self.origin = image * (self.height * self.width)

        # For each bin, its window's sides and the samples to look at. These counts alone go to the host.
        if sampling_ratio:
            self.sides = torch.full_like(self.size, 2 * sampling_ratio, dtype=torch.int32)
            self.counts = (sampling_ratio * torch.tensor([2, 2, 1, 1], device="cpu")).expand(len(image), 4)
        else:
            lengths = _pair(rois, self.width, self.height)
            self.first, last = (
                self._pixel_under(each, lengths) for each in (0.0, (self.grid - 1).clamp(min=0))
            )
            self.sides = ((last + 1).minimum(lengths - 1) - self.first + 1).clamp(min=1).int()
            # Adaptive samples are over half a pixel apart, so no more than these meet the map.
            samples = self.grid.minimum(2 * lengths + 8).clamp(min=1).int()
            self.counts = torch.cat([self.sides, samples], dim=1).cpu().long()

    def _pixel_under(self, sample: Tensor | float, lengths: Tensor) -> Tensor:
        position = self.start + (sample + 0.5) * self.size / self.grid.clamp(min=1)
        return position.clamp(min=0).minimum(lengths - 1).floor()

    def chunks(self) -> Iterator[Entries]:
        """Yield the entries of as many bins as fit the working memory, and of at least one."""
        ends = (self.counts[:, 0] * self.counts[:, 1]).cumsum(0)
        most_entries = CHUNK_ELEMENTS // (self.channels + _TEMPORARIES)
        most_bins = CHUNK_ELEMENTS // (_TEMPORARIES * int(self.counts.max()))
        start = done = 0
        while start < len(ends):
            fitting = int(torch.searchsorted(ends, done + most_entries, right=True))
            stop = max(min(fitting, start + most_bins), start + 1)
            end = int(ends[stop - 1])
            yield self._entries(slice(start, stop), end - done)
            start, done = stop, end

    def _entries(self, bins: slice, count: int) -> Entries:
        largest = self.counts[bins].amax(0).tolist()
        x, y = (self._axis(bins, axis, largest[axis], largest[2 + axis]) for axis in range(2))
        across = self.sides[bins, 0]
        areas = across * self.sides[bins, 1]
        bin = torch.repeat_interleave(areas, output_size=count)
        firsts = areas.cumsum(0, dtype=torch.int32) - areas
        within = torch.arange(count, dtype=torch.int32, device=bin.device) - firsts.index_select(0, bin)
        across = across.index_select(0, bin)
        row = within // across
        y, x = _picked(y, bin, row), _picked(x, bin, within - row * across)
        pixel = self.origin[bins].index_select(0, bin) + y.pixel * self.width + x.pixel
        return Entries(bin + bins.start, pixel, y.uses * x.uses > 0, y, x)

    def _axis(self, bins: slice, axis: int, side: int, samples: int) -> Taps:
        length = self.height if axis else self.width
        start, size, grid = (each[bins, axis, None] for each in (self.start, self.size, self.grid))
        taps = _taps(start, size, grid, samples, length)
        return taps if self.sampling_ratio else _merged(taps, self.first[bins, axis, None].int(), side)


def _pair(like: Tensor, x: int, y: int) -> Tensor:
    """Fill it on the device: a copy from the host would wait for the queue."""
    return torch.cat([like.new_full((1,), x), like.new_full((1,), y)])


def _picked(taps: Taps, bin: Tensor, tap: Tensor) -> Taps:
    at = bin * taps.pixel.shape[1] + tap
    return Taps(*(field.flatten().index_select(0, at) for field in taps))


def _taps(start: Tensor, size: Tensor, grid: Tensor, samples: int, length: int) -> Taps:
    """Return two taps for each sample of each bin: all the lower pixels, then all the upper."""
    number = torch.arange(samples, dtype=start.dtype, device=start.device)
    # A bin that has more samples than were asked for starts with the last two before the map.
    skipped = (((-1 - start) * (grid / size)).floor() - 2).clamp(min=0)
    number = number + skipped.where(grid > samples, 0)
    position = start + (number + 0.5) * size / grid
    used = (position >= -1) & (position <= length) & (number < grid)
    clamped = position.where(used, 0).clamp(0, length - 1)
    low, uses = clamped.floor(), used.float()
    share = uses / grid.clamp(min=1)
    upper = (clamped - low) * share
    slope = share.where((position >= 0) & (position < length - 1), 0)
    pixel = torch.cat([low, low + 1], 1).int().clamp(max=length - 1)
    return Taps(pixel, torch.cat([share - upper, upper], 1), torch.cat([-slope, slope], 1), uses.repeat(1, 2))


def _merged(taps: Taps, first: Tensor, side: int) -> Taps:
    """Add up the taps of each pixel. Adaptive samples leave no gap, so this about halves each side."""
    bins, steps = (
        torch.arange(count, dtype=first.dtype, device=first.device) for count in (len(first), side)
    )
    slots = (taps.pixel - first).clamp(0, side - 1) + side * bins[:, None]
    fields = torch.stack(taps[1:], dim=2).flatten(0, 1)
    sums = fields.new_zeros(len(first) * side, 3).index_add_(0, slots.flatten(), fields)
    return Taps(first + steps, *sums.view(-1, side, 3).unbind(2))
