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

from mmops.backends.cpu._attention.packing import PIXEL, Attention, load_pair, prefetch_pair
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
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Values,
    constant,
    emit_load,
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
) -> Lowering:
    """Store a group's offsets. It is an intrinsic since vectors of integers take no operators."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        target, start, x, y, near, table, sample, table_stride = args
        zero, one, pixel = (constant(ir.IntType(64), each) for each in (0, 1, PIXEL))
        third_row = builder.add(sample, builder.add(table_stride, table_stride))
        row_stride = builder.add(emit_load(context, builder, by_sample, table, sample), one)
        origin = emit_load(context, builder, by_sample, table, third_row)
        within = builder.add(
            builder.mul(builder.fptosi(y, one.type), row_stride), builder.fptosi(x, one.type)
        )
        upper = builder.add(origin, within)
        for shift, corner in ((0, upper), (LANES, builder.add(upper, row_stride))):
            offsets = builder.select(near, builder.mul(corner, pixel), zero)
            emit_store(context, builder, corners, target, builder.add(start, start.type(shift)), offsets)

    return types.none(corners, types.intp, left, top, is_near, by_sample, types.intp, types.intp), generate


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
    _store_corners(corners, 2 * LANES * group, left, top, is_near, call.by_sample, first, call.padded_samples)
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
