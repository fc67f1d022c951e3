"""Pooling bins from bilinear samples, for RoIAlign and its deformable and rotated forms."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.bilinear import (
    add_due,
    add_sample,
    corner_values,
    merged_weights,
    spread,
    tap_weights,
    taps_at,
)
from mmops.backends.cuda._pooling.bins import Axis, locate, offset_index
from mmops.backends.cuda._pooling.tiles import (
    Maps,
    Place,
    Pooling,
    Tile,
    beats,
    load_tile,
    maps_of,
    most_steps,
    own_bins,
    own_tile,
    store_tile,
)
from mmops.backends.cuda._runtime.arithmetic import divided, scalar_like, zero_sums
from mmops.backends.cuda._runtime.launch import blocks, kernel, summed_dtype


class Sampling(NamedTuple):
    """The kernels' last arguments.

    Attributes:
        gain: Multiplies the offsets, or the angles of turned RoIs.
        aligned: 0 or 1.
        mode: "avg", "max", or "turned" for the average in rotated RoIs.
        by_area: Whether the maps are one level of a pyramid, which skips the RoIs of the others.
        least_area: Of that level's RoIs.
        next_area: Of the next level's, or NaN.
    """

    offset: Tensor | None
    spatial_scale: float
    sampling_ratio: int
    gain: float
    aligned: int
    mode: str
    by_area: bool = False
    least_area: float = 0.0
    next_area: float = 0.0


def pool(pooling: Pooling, sampling: Sampling, into: Tensor | None = None) -> Tensor:
    return pooling.gather(_pool, *sampling, into=into)


def input_gradient(grad_output: Tensor, pooling: Pooling, sampling: Sampling, exact: bool) -> Tensor:
    maps = pooling.arranged(pooling.input) if sampling.mode == "max" else None
    return pooling.scatter(_spread_gradient, grad_output, exact, maps, *sampling)


def offset_gradient(grad_output: Tensor, offset: Tensor, pooling: Pooling, sampling: Sampling) -> Tensor:
    """Each block of channels writes its own part, so the sum has a fixed order."""
    tile, maps = pooling.gathering_tile(), pooling.arranged(pooling.input)
    allocate = offset.new_zeros if sampling.by_area else offset.new_empty
    parts = allocate((blocks(maps.shape[1], tile.columns), *offset.shape), dtype=summed_dtype(maps))
    pooling.launch(_offset_gradient, tile, maps, pooling.arranged(grad_output), parts, *sampling)
    return parts.sum(0).to(offset.dtype)


@kernel
def _pool(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    input: tl.tensor,
    output: tl.tensor,
    PLANAR_OUTPUT: tl.constexpr,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    gain: tl.float64,
    aligned: tl.int32,
    MODE: tl.constexpr,
    BY_AREA: tl.constexpr,
    least_area: tl.float64,
    next_area: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    if BY_AREA:
        place = _on_level(place, rois, least_area, next_area)
        if tl.max(place.real.to(tl.int32)) == 0:
            return
    options = spatial_scale, sampling_ratio, gain, aligned
    image, down, across, frame = locate(rois, offset, place, images, maps, options, MODE == "turned")
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    zeros = zero_sums(tile.mask.shape, input)
    if MODE == "max":
        pooled, _, _ = _first_largest(zeros, input, down, across, tile, maps)
    elif MODE == "avg" and PLANAR:  # Loads that gather bound the speed here, not instructions.
        pooled = averaged(each_pixel_once(zeros, (input,), down, across, tile, maps, False), down, across)
    else:
        pooled = averaged(_sum(zeros, input, down, across, frame, tile, maps, MODE == "turned"), down, across)
    store_tile(output, pooled, place, tile, maps, PLANAR_OUTPUT)


@kernel
def _spread_gradient(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    gain: tl.float64,
    aligned: tl.int32,
    MODE: tl.constexpr,
    BY_AREA: tl.constexpr,
    least_area: tl.float64,
    next_area: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    if BY_AREA:
        place = _on_level(place, rois, least_area, next_area)
        if tl.max(place.real.to(tl.int32)) == 0:
            return
    options = spatial_scale, sampling_ratio, gain, aligned
    image, down, across, frame = locate(rois, offset, place, images, maps, options, MODE == "turned")
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    gradient = load_tile(grad_output, place, tile, maps, PLANAR)
    if MODE == "max":
        # Finding the winners again is cheaper than writing and keeping two positions for each output.
        _, at_y, at_x = _first_largest(zero_sums(tile.mask.shape, input), input, down, across, tile, maps)
        y, x = taps_at(at_y, tile.mask, height), taps_at(at_x, tile.mask, width)
        spread((floats, integers, scale), gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)
    else:
        share = averaged(gradient, down, across)
        if MODE == "turned":
            _spread_turned((floats, integers, scale), share, down, across, frame, tile, maps)
        else:
            each_pixel_once(share, (floats, integers, scale), down, across, tile, maps, True)


@kernel
def _offset_gradient(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    input: tl.tensor,
    grad_output: tl.tensor,
    parts: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    gain: tl.float64,
    aligned: tl.int32,
    MODE: tl.constexpr,
    BY_AREA: tl.constexpr,
    least_area: tl.float64,
    next_area: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    if BY_AREA:
        place = _on_level(place, rois, least_area, next_area)
        if tl.max(place.real.to(tl.int32)) == 0:
            return
    options = spatial_scale, sampling_ratio, gain, aligned
    image, down, across, frame = locate(rois, offset, place, images, maps, options, MODE == "turned")
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    by_y, by_x = _slopes(zero_sums(tile.mask.shape, input), input, down, across, tile, maps)
    gradient = averaged(load_tile(grad_output, place, tile, maps, PLANAR), down, across)
    part = parts + place.channel_block.to(tl.int64) * 2 * count + offset_index(place)
    tl.store(part, over_channels(gradient * by_x) * frame[0], place.real)
    tl.store(part + rows * columns, over_channels(gradient * by_y) * frame[1], place.real)


@triton.jit
def _on_level(place: Place, rois: tl.tensor, least_area: tl.float64, next_area: tl.float64) -> Place:
    """Leave only the bins of one level's RoIs real. An area that is NaN counts as the smallest."""
    box = rois + place.roi * 5
    width = tl.load(box + 3, place.real, other=0.0) - tl.load(box + 1, place.real, other=0.0)
    height = tl.load(box + 4, place.real, other=0.0) - tl.load(box + 2, place.real, other=0.0)
    area = width * height
    area = tl.where(area == area, area, float("-inf"))
    real = place.real & (area >= scalar_like(least_area, area)) & ~(area >= scalar_like(next_area, area))
    return Place(
        place.number, real, place.roi, place.row, place.column, place.rows, place.columns, place.channel_block
    )


@triton.jit
def over_channels(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _position(axis: Axis, sample: tl.int32) -> tl.tensor:
    return axis.start + divided((axis.first + sample + 0.5) * axis.size, axis.grid)


@triton.jit
def averaged(total: tl.tensor, down: Axis, across: Axis) -> tl.tensor:
    """Divide by the number of samples, which may be too large for a float."""
    one = tl.full(down.grid.shape, 1.0, total.dtype)
    return total * divided(one, tl.maximum(down.grid, 1.0)) * divided(one, tl.maximum(across.grid, 1.0))


@triton.jit
def _turned_taps(v: tl.tensor, u: tl.tensor, wanted: tl.tensor, frame: tl.tuple, maps: Maps) -> tl.tuple:
    centre_y, centre_x, cos, sin = frame
    y, x = v * cos - u * sin + centre_y, v * sin + u * cos + centre_x
    return taps_at(y, wanted, maps.height), taps_at(x, wanted, maps.width)


@triton.jit
def _sum(
    total: tl.tensor,
    input: tl.tensor,
    down: Axis,
    across: Axis,
    frame: tl.tuple,
    tile: Tile,
    maps: Maps,
    TURNED: tl.constexpr,
) -> tl.tensor:
    rows, columns = most_steps(down.count, across.count)
    row = 0
    while row < rows:
        v = _position(down, row)
        if not TURNED:
            y = taps_at(v, row < down.count, maps.height)
        column = 0
        while column < columns:
            u = _position(across, column)
            if TURNED:
                y, x = _turned_taps(v, u, (row < down.count) & (column < across.count), frame, maps)
            else:
                x = taps_at(u, column < across.count, maps.width)
            total = add_sample(total, input, y, x, tile, maps)
            column += 1
        row += 1
    return total


@triton.jit
def _first_largest(
    zeros: tl.tensor, input: tl.tensor, down: Axis, across: Axis, tile: Tile, maps: Maps
) -> tl.tuple:
    """Return the first largest sample, with its y and x. For a bin with none, a 0 from off the map."""
    rows, columns = most_steps(down.count, across.count)
    best = zeros
    best_y = tl.full(zeros.shape, -2.0, down.start.dtype)
    best_x = best_y
    row = 0
    while row < rows:
        at_y = _position(down, row)
        y = taps_at(at_y, row < down.count, maps.height)
        column = 0
        while column < columns:
            at_x = _position(across, column)
            value = add_sample(zeros, input, y, taps_at(at_x, column < across.count, maps.width), tile, maps)
            better = ((row + column == 0) | beats(value, best)) & (
                (row < down.count) & (column < across.count)
            )
            best = tl.where(better, value, best)
            best_y, best_x = tl.where(better, at_y, best_y), tl.where(better, at_x, best_x)
            column += 1
        row += 1
    return best, best_y, best_x


@triton.jit
def _slopes(zeros: tl.tensor, input: tl.tensor, down: Axis, across: Axis, tile: Tile, maps: Maps) -> tl.tuple:
    """Return the derivatives of a bin's sum by y and by x. A sample that is clamped has none."""
    rows, columns = most_steps(down.count, across.count)
    by_y, by_x = zeros, zeros
    row = 0
    while row < rows:
        at_y = _position(down, row)
        y = taps_at(at_y, row < down.count, maps.height)
        column = 0
        while column < columns:
            at_x = _position(across, column)
            x = taps_at(at_x, column < across.count, maps.width)
            top_left, top_right, low_left, low_right = corner_values(input, y, x, tile, maps)
            lower, right = y.fraction.to(zeros.dtype), x.fraction.to(zeros.dtype)
            by_y = tl.fma(low_left - top_left, tl.where(at_y >= 0, 1 - right, 0.0), by_y)
            by_y = tl.fma(low_right - top_right, tl.where(at_y >= 0, right, 0.0), by_y)
            by_x = tl.fma(top_right - top_left, tl.where(at_x >= 0, 1 - lower, 0.0), by_x)
            by_x = tl.fma(low_right - low_left, tl.where(at_x >= 0, lower, 0.0), by_x)
            column += 1
        row += 1
    return by_y, by_x


@triton.jit
def each_pixel_once(
    values: tl.tensor,
    memory: tl.tuple,
    down: Axis,
    across: Axis,
    tile: Tile,
    maps: Maps,
    SPREAD: tl.constexpr,
) -> tl.tensor:
    """Add an upright bin's pixels to `values` from `(input,)`, or spread `values` into the three sums."""
    rows, columns = most_steps(down.count, across.count)
    nothing = tl.full(down.start.shape, 0.0, down.start.dtype)
    first_x = taps_at(_position(across, 0), across.count > 0, maps.width)
    y = taps_at(_position(down, 0), down.count > 0, maps.height)
    carried_y = nothing, nothing
    row = 0
    while row < rows:
        row += 1
        next_y = taps_at(_position(down, row), row < down.count, maps.height)
        y_weights, y_due, carried_y = merged_weights(y, next_y, carried_y)
        x = first_x
        carried_x = nothing, nothing
        column = 0
        while column < columns:
            column += 1
            next_x = taps_at(_position(across, column), column < across.count, maps.width)
            x_weights, x_due, carried_x = merged_weights(x, next_x, carried_x)
            if SPREAD:
                spread(memory, values, y, x, y_weights, x_weights, tile, maps)
            else:
                values = add_due(values, memory[0], y, x, (y_weights, x_weights), (y_due, x_due), tile, maps)
            x = next_x
        y = next_y
    return values


@triton.jit
def _spread_turned(
    sums: tl.tuple, gradient: tl.tensor, down: Axis, across: Axis, frame: tl.tuple, tile: Tile, maps: Maps
) -> None:
    rows, columns = most_steps(down.count, across.count)
    row = 0
    while row < rows:
        v = _position(down, row)
        column = 0
        while column < columns:
            wanted = (row < down.count) & (column < across.count)
            y, x = _turned_taps(v, _position(across, column), wanted, frame, maps)
            spread(sums, gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)
            column += 1
        row += 1
