"""Pooling bins from bilinear samples, for RoIAlign and its relatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype


class Axis(NamedTuple):
    """Along one axis, for each bin: sample i of `grid` lies at `start + (i + 0.5) * size / grid`."""

    start: Tensor
    size: Tensor
    grid: Tensor


def pool_rois(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str = "avg",
    aligned: bool = True,
    gamma: float = 0.0,
) -> Tensor:
    corners = (rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0))[:, :, None, None]
    axes = []
    for plane, bins in ((1, output_size[0]), (0, output_size[1])):
        start, extent = corners[:, plane], corners[:, plane + 2] - corners[:, plane]
        extent = extent if aligned else extent.clamp(min=1)
        size = extent / extent.new_full((1,), bins)  # Some devices multiply by a scalar's reciprocal.
        grid = torch.full_like(size, sampling_ratio) if sampling_ratio else size.ceil().clamp(min=0)
        if offset is not None:
            start = start + (gamma * extent).nan_to_num(0, 0, 0) * offset[:, plane].to(rois.dtype)
        position = torch.arange(bins, device=rois.device, dtype=rois.dtype)
        start = start + (position[:, None] if plane else position) * size
        axes.append(Axis(start, size, grid))
    image = rois[:, 0].where(corners.flatten(1).isfinite().all(1), -1)
    return pool_bins(input, image, axes, output_size, sampling_ratio, pool_mode)


def pool_bins(
    input: Tensor,
    image: Tensor,
    axes: Sequence[Axis],
    output_size: Sequence[int],
    sampling_ratio: int,
    pool_mode: str,
) -> Tensor:
    """Pool upright bins. `image` has each RoI's, and `axes`, which are y and x, broadcast to `(K, h, w)`."""
    images, channels, height, width = input.shape
    shape = (len(image), *output_size)
    image = image[:, None, None].expand(shape).flatten()
    axes = [Axis(*(part.expand(shape).flatten() for part in axis)) for axis in axes]
    valid = (image >= 0) & (image < images) & axes[0].start.isfinite() & axes[1].start.isfinite()
    y, x = (Axis(*(part.where(valid, 0) for part in axis)) for axis in axes)
    origin = image.where(valid, 0).long() * (height * width)
    pooled = _pool_bins(pixel_rows(input), origin, y, x, (height, width), sampling_ratio, pool_mode)
    pooled = pooled.where(valid[:, None], torch.nan)
    return pooled.view(*shape, channels).permute(0, 3, 1, 2).to(input.dtype)


def pixel_rows(maps: Tensor) -> Tensor:
    """Return NCHW maps as `(N * H * W, C)`, in the dtype of their sums."""
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1]).to(summed_dtype(maps))


def pool_points(
    pixels: Tensor, origin: Tensor, y: Tensor, x: Tensor, map_size: tuple[int, int], mode: str
) -> Tensor:
    """Return the "sum" or the first "max" of the samples at each row of `y` and `x`."""

    def pool(pixels: Tensor, part: slice) -> Tensor:
        samples = sample_clamped(pixels, origin[part, None], y[part], x[part], map_size)
        return samples.sum(1) if mode == "sum" else samples.max(1).values

    parts = chunks(len(y), y.shape[1] * pixels.shape[1])
    return torch.cat([recomputed(pool, pixels, part) for part in parts])


def _pool_bins(
    pixels: Tensor, origin: Tensor, y: Axis, x: Axis, map_size: tuple[int, int], ratio: int, mode: str
) -> Tensor:
    first_y, count_y = _samples_near_map(y, map_size[0], ratio)
    first_x, count_x = _samples_near_map(x, map_size[1], ratio)

    def pool(bins: Tensor, rows: int, columns: int) -> Tensor:
        ys, xs = _positions(y, first_y, bins, rows), _positions(x, first_x, bins, columns)
        pooled = recomputed(_reduce_samples, pixels, origin[bins], ys, xs, map_size, mode)
        if mode == "max":
            return pooled
        return pooled / y.grid[bins, None].to(pooled.dtype) / x.grid[bins, None].to(pooled.dtype)

    return pool_by_counts(pool, count_y, count_x, pixels)


def pool_by_counts(
    pool: Callable[[Tensor, int, int], Tensor], count_y: Tensor, count_x: Tensor, pixels: Tensor
) -> Tensor:
    """Call `pool(bins, rows, columns)` on chunks of bins with as many samples, so that nothing is padded.

    Returns a row of channels for each bin, which is 0 where it has no samples.
    """
    base = int(count_x.max()) + 1
    kinds = count_y * base + count_x
    order, parts = [], []
    for kind in kinds.unique().tolist():
        rows, columns = divmod(kind, base)
        members = (kinds == kind).nonzero().squeeze(1)
        for part in chunks(len(members), rows * columns * pixels.shape[1]):
            bins = members[part]
            order.append(bins)
            parts.append(
                pool(bins, rows, columns) if rows * columns else pixels.new_zeros(len(bins), pixels.shape[1])
            )
    return torch.cat(parts).index_select(0, torch.cat(order).argsort())


def _samples_near_map(axis: Axis, length: int, sampling_ratio: int) -> tuple[Tensor, Tensor]:
    """Return the first and the count of the samples on the map or just off it. The others are all 0."""
    start, size, grid = (part.detach() for part in axis)
    if sampling_ratio:
        return torch.zeros_like(grid), grid.long()
    step = (size / grid).where(grid > 1, 1)
    first = (((-1 - start) / step).floor() - 2).clamp(min=0).minimum(grid)
    last = (((length - start) / step).ceil() + 2).minimum(grid)
    # Adaptive samples are over half a pixel apart. The cap matters where rounding hides that.
    return first, (last - first).clamp(0, 2 * length + 10).long()


def _positions(axis: Axis, first: Tensor, bins: Tensor, count: int) -> Tensor:
    start, size, grid = (part[bins, None] for part in axis)
    sample = first[bins, None] + torch.arange(count, device=start.device, dtype=start.dtype)
    return start + (sample + 0.5) * size / grid


def _reduce_samples(
    pixels: Tensor, origin: Tensor, ys: Tensor, xs: Tensor, map_size: tuple[int, int], mode: str
) -> Tensor:
    samples = sample_clamped(pixels, origin[:, None, None], ys[:, :, None], xs[:, None, :], map_size).flatten(
        1, 2
    )
    return samples.sum(1) if mode == "avg" else samples.max(1).values


def sample_clamped(pixels: Tensor, origin: Tensor, y: Tensor, x: Tensor, map_size: tuple[int, int]) -> Tensor:
    """Interpolate rows of `pixels`, `(N * H * W, C)`: clamped up to a pixel off the map, and 0 beyond.

    `origin` is the first row of each sample's image. It, `y` and `x` broadcast to the result's shape.
    """
    height, width = map_size
    (rows, inside_y), (columns, inside_x) = _taps(y, height, pixels.dtype), _taps(x, width, pixels.dtype)
    total = pixels.new_zeros(())
    for row, row_weight in rows:
        for column, column_weight in columns:
            at = origin + row * width + column
            values = pixels.index_select(0, at.flatten()).view(*at.shape, -1)
            total = total + values * (row_weight * column_weight).unsqueeze(-1)
    return total.where((inside_y & inside_x).unsqueeze(-1), 0)


def _taps(position: Tensor, length: int, dtype: torch.dtype) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    inside = (position >= -1) & (position <= length)
    # On a pixel, the first too, the derivative is the one towards the next. `clamp` would give 0 there.
    position = position.where(inside & (position >= 0), 0).clamp(max=length - 1)
    low = position.detach().long()
    fraction = (position - low).to(dtype)
    return [(low, 1 - fraction), ((low + 1).clamp(max=length - 1), fraction)], inside
