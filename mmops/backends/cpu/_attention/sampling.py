"""Where the samples of deformable attention lie in the packed values. They are located in groups of 16.

For each group, `corners` holds a vector of offsets of the upper left pixels and one of the lower left.
`corner_weights` holds a vector for each of the four corners, row by row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mmops.backends.cpu._attention.packing import Attention, load_pair, prefetch_pair
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import (
    LANES,
    Mask,
    Real,
    Vector,
    deinterleave,
    floor,
    load,
    load_first,
    prefetch,
    store,
    where,
)
from mmops.backends.cpu._simd.codegen import (
    INT32,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Values,
    constant,
    emit_load,
    emit_splat,
    emit_store,
)

BLOCK = 8  # Queries that are located together, ahead of their sums.
UPPER, LOWER = 0, 1


class Samples(NamedTuple):
    fraction_x: Vector
    fraction_y: Vector
    is_near: Mask  # The map. The corners of another sample are zeros.
    weight: Vector  # NaN for a location that is not finite.


@intrinsic
def _store_corners(
    typer: Typer,
    corners: Type,
    at: Type,
    left: Type,
    top: Type,
    is_near: Type,
    by_sample: Type,
    first: Type,
    stride: Type,
    pixel: Type,
) -> Lowering:
    """Store a group's offsets. It is an intrinsic since vectors of integers take no operators."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        target, start, x, y, near, table, sample, table_stride, channels = args
        zero, one = (constant(ir.IntType(64), each) for each in (0, 1))
        narrow = ir.VectorType(INT32, LANES)
        log_channels = emit_splat(builder, builder.cttz(channels, ir.IntType(1)(1)))
        third_row = builder.add(sample, builder.add(table_stride, table_stride))
        row_stride = builder.add(emit_load(context, builder, by_sample, table, sample), one)
        origin = emit_load(context, builder, by_sample, table, third_row)
        # Before AVX-512, vectors convert and multiply only from 32 bits, which is enough for a side.
        factors = builder.fptosi(x, narrow), builder.fptosi(y, narrow), builder.trunc(row_stride, narrow)
        column, row, row_stride = (builder.sext(each, one.type) for each in factors)
        within = builder.add(builder.mul(row, row_stride), column)
        upper = builder.add(origin, within)
        for shift, corner in ((0, upper), (LANES, builder.add(upper, row_stride))):
            offsets = builder.select(near, builder.shl(corner, log_channels), zero)
            emit_store(context, builder, corners, target, builder.add(start, start.type(shift)), offsets)

    return types.none(corners, types.intp, left, top, is_near, by_sample, *[types.intp] * 3), generate


@step
def locate(call: Attention, corners: Array, group: int, row: int, first: int) -> Samples:
    """Locate up to 16 of a row's samples, from its `first`, and store their corners as `group`."""
    at, count = row * call.samples + first, call.samples - first
    front, back = load_pair(call.locations, 2 * at, 2 * count)
    u, v = deinterleave(front, back)
    width, height = load(call.sides, first), load(call.sides, call.padded_samples + first)
    x, y = u * width - 0.5, v * height - 0.5
    is_near = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = where(is_near, x, 0), where(is_near, y, 0)
    left, top = floor(x), floor(y)
    table, stride = call.by_sample, call.padded_samples
    _store_corners(corners, 2 * LANES * group, left, top, is_near, table, first, stride, call.pixel)
    nan_unless_finite = (u - u) + (v - v)
    return Samples(x - left, y - top, is_near, load_first(call.weights, at, count) + nan_unless_finite)


@step
def locate_block(call: Attention, corners: Array, corner_weights: Array, begin: int, end: int) -> None:
    """Locate all samples of one head's rows from `begin` to `end`."""
    group = 0
    for row in range(begin, end, call.heads):
        for first in range(0, call.samples, LANES):
            right, down, _, weight = locate(call, corners, group, row, first)
            at, upper, lower = 4 * LANES * group, weight * (1 - down), weight * down
            store(corner_weights, at, upper * (1 - right))
            store(corner_weights, at + LANES, upper * right)
            store(corner_weights, at + 2 * LANES, lower * (1 - right))
            store(corner_weights, at + 3 * LANES, lower * right)
            group += 1


@step
def prefetch_next_block(
    call: Attention, locations: Array, weights: Array, rows: Array, row: int, channel: int
) -> None:
    row += BLOCK * call.heads
    prefetch_pair(locations, 2 * row * call.samples)
    prefetch(weights, row * call.samples)
    if call.samples % LANES:  # The row's vectors then reach into one more cache line.
        prefetch(locations, 2 * (row * call.samples + LANES))
        prefetch(weights, row * call.samples + LANES)
    prefetch_pair(rows, row * call.channels + channel)


@step
def corners_of(corners: Array, group: int, lane: int) -> tuple[int, int]:
    """Return the offsets of a sample's upper left and lower left pixel."""
    at = 2 * LANES * group + lane
    return corners[np.uintp(at)], corners[np.uintp(at + LANES)]  # Unsigned indices skip a test for wrapping.


@step
def weights_of(corner_weights: Array, group: int, lane: int, side: int) -> tuple[Real, Real]:
    """Return the weights of the left and the right pixel on a sample's `UPPER` or `LOWER` side."""
    at = (4 * group + 2 * side) * LANES + lane
    return corner_weights[np.uintp(at)], corner_weights[np.uintp(at + LANES)]
