"""Pooling bins from bilinear samples, for RoIAlign and its deformable and rotated forms."""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling import tiles
from mmops.backends.cuda._pooling.bilinear import (
    add_sample,
    corner_values,
    merged_weights,
    spread,
    tap_weights,
    taps_at,
)
from mmops.backends.cuda._pooling.bins import EXTRA, Axis, X, Y, read, read_axis
from mmops.backends.cuda._pooling.tiles import Maps, Tile, beats, load_tile, most_steps, own_tile, store_tile
from mmops.backends.cuda._runtime.arithmetic import divided, zero_sums
from mmops.backends.cuda._runtime.launch import blocks, kernel, summed_dtype
from mmops.backends.cuda._runtime.transpose import channels_last

# The "turned" mode averages. Its axes run along the box's own sides, from its centre, and its table has
# these further rows: the centre's y and x, and the angle's cosine and sine.
TURN_FIELDS = 4


def pool(input: Tensor, table: Tensor, mode: str = "avg") -> Tensor:
    """`mode` is "avg", "max" or "turned"."""
    return tiles.gather(_pool, input, table, mode)


def input_gradient(
    grad_output: Tensor, input: Tensor, table: Tensor, exact: bool, mode: str = "avg"
) -> Tensor:
    maps = channels_last(input) if mode == "max" else None
    return tiles.scatter(_spread_gradient, grad_output, input, table, exact, maps, mode)


def position_gradient(grad_output: Tensor, input: Tensor, table: Tensor) -> Tensor:
    """Return the gradient of each averaged bin's x and y, `(2, K, h, w)`.

    Each block of channels writes its own part, so the sum has a fixed order.
    """
    tile = tiles.gathering_tile(input.shape[1])
    parts = input.new_empty((blocks(input.shape[1], tile[1]), 2, *table.shape[1:]), dtype=summed_dtype(input))
    tiles.launch(
        _position_gradient, tile, input, table, channels_last(input), channels_last(grad_output), parts
    )
    return parts.sum(0)


@kernel
def _pool(
    table: tl.tensor,
    count: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    input: tl.tensor,
    output: tl.tensor,
    per_roi: tl.int32,
    PLANAR: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    maps = Maps(channels, height, width)
    tile = own_tile(table, count, maps, BINS, CHANNELS)
    down, across = read_axis(tile.entries, Y), read_axis(tile.entries, X)
    zeros = zero_sums(tile.mask.shape, input)
    if MODE == "max":
        pooled, _, _ = _first_largest(zeros, input, down, across, tile, maps)
    else:
        pooled = _averaged(_sum(zeros, input, down, across, tile, maps, MODE == "turned"), down, across)
    store_tile(output, pooled, tile, maps, per_roi, PLANAR)


@kernel
def _spread_gradient(
    table: tl.tensor,
    count: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
    MODE: tl.constexpr,
) -> None:
    maps = Maps(channels, height, width)
    tile = own_tile(table, count, maps, BINS, CHANNELS)
    down, across = read_axis(tile.entries, Y), read_axis(tile.entries, X)
    gradient = load_tile(grad_output, tile, maps)
    if MODE == "max":
        # Finding the winners again is cheaper than writing and keeping two positions for each output.
        _, at_y, at_x = _first_largest(zero_sums(tile.mask.shape, input), input, down, across, tile, maps)
        y, x = taps_at(at_y, tile.mask, height), taps_at(at_x, tile.mask, width)
        spread((floats, integers, scale), gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)
    elif MODE == "turned":
        _spread_turned((floats, integers, scale), _averaged(gradient, down, across), down, across, tile, maps)
    else:
        _spread_upright(
            (floats, integers, scale), _averaged(gradient, down, across), down, across, tile, maps
        )


@kernel
def _position_gradient(
    table: tl.tensor,
    count: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    input: tl.tensor,
    grad_output: tl.tensor,
    parts: tl.tensor,
) -> None:
    maps = Maps(channels, height, width)
    tile = own_tile(table, count, maps, BINS, CHANNELS)
    down, across = read_axis(tile.entries, Y), read_axis(tile.entries, X)
    by_y, by_x = _slopes(zero_sums(tile.mask.shape, input), input, down, across, tile, maps)
    gradient = _averaged(load_tile(grad_output, tile, maps), down, across)
    part = parts + tl.program_id(0) // tl.cdiv(count, BINS) * 2 * tile.entries.stride + tile.bin
    tl.store(part, _over_channels(gradient * by_x), tile.entries.real)
    tl.store(part + count, _over_channels(gradient * by_y), tile.entries.real)


@triton.jit
def _over_channels(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _position(axis: Axis, sample: tl.int32) -> tl.tensor:
    return axis.start + divided((axis.first + sample + 0.5) * axis.size, axis.grid)


@triton.jit
def _averaged(total: tl.tensor, down: Axis, across: Axis) -> tl.tensor:
    """Divide by the number of samples, which may be too large for a float."""
    one = tl.full(down.grid.shape, 1.0, total.dtype)
    return total * divided(one, tl.maximum(down.grid, 1.0)) * divided(one, tl.maximum(across.grid, 1.0))


@triton.jit
def _read_turn(tile: Tile) -> tl.tuple:
    entries = tile.entries
    return read(entries, EXTRA), read(entries, EXTRA + 1), read(entries, EXTRA + 2), read(entries, EXTRA + 3)


@triton.jit
def _turned_taps(v: tl.tensor, u: tl.tensor, wanted: tl.tensor, turn: tl.tuple, maps: Maps) -> tl.tuple:
    centre_y, centre_x, cos, sin = turn
    y, x = v * cos - u * sin + centre_y, v * sin + u * cos + centre_x
    return taps_at(y, wanted, maps.height), taps_at(x, wanted, maps.width)


@triton.jit
def _sum(
    total: tl.tensor, input: tl.tensor, down: Axis, across: Axis, tile: Tile, maps: Maps, TURNED: tl.constexpr
) -> tl.tensor:
    rows, columns = most_steps(down.count, across.count)
    if TURNED:
        turn = _read_turn(tile)
    row = 0
    while row < rows:
        v = _position(down, row)
        if not TURNED:
            y = taps_at(v, row < down.count, maps.height)
        column = 0
        while column < columns:
            u = _position(across, column)
            if TURNED:
                y, x = _turned_taps(v, u, (row < down.count) & (column < across.count), turn, maps)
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
def _spread_upright(
    sums: tl.tuple, gradient: tl.tensor, down: Axis, across: Axis, tile: Tile, maps: Maps
) -> None:
    """Add to each pixel of a bin once. Adaptive samples share most pixels, and atomics bound the speed."""
    rows, columns = most_steps(down.count, across.count)
    nothing = tl.full(down.start.shape, 0.0, down.start.dtype)
    first_x = taps_at(_position(across, 0), across.count > 0, maps.width)
    y = taps_at(_position(down, 0), down.count > 0, maps.height)
    carried_y = nothing, nothing
    row = 0
    while row < rows:
        row += 1
        next_y = taps_at(_position(down, row), row < down.count, maps.height)
        y_weights, carried_y = merged_weights(y, next_y, carried_y)
        x = first_x
        carried_x = nothing, nothing
        column = 0
        while column < columns:
            column += 1
            next_x = taps_at(_position(across, column), column < across.count, maps.width)
            x_weights, carried_x = merged_weights(x, next_x, carried_x)
            spread(sums, gradient, y, x, y_weights, x_weights, tile, maps)
            x = next_x
        y = next_y


@triton.jit
def _spread_turned(
    sums: tl.tuple, gradient: tl.tensor, down: Axis, across: Axis, tile: Tile, maps: Maps
) -> None:
    rows, columns = most_steps(down.count, across.count)
    turn = _read_turn(tile)
    row = 0
    while row < rows:
        v = _position(down, row)
        column = 0
        while column < columns:
            wanted = (row < down.count) & (column < across.count)
            y, x = _turned_taps(v, _position(across, column), wanted, turn, maps)
            spread(sums, gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)
            column += 1
        row += 1
