"""Gathering, grouping and interpolating features. One kernel reads them, or in backward adds into them.

Results are `(groups, channels, positions)`. A group is a cloud of a batch, or a centre of a stack.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.clouds import cloud_ranges
from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, index_type, kernel
from mmops.backends.cuda._runtime.sums import Sums, add_to, fast_and_exact, largest
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("grouping_operation", dtypes=FLOATS)
def grouping_operation(features: Tensor, indices: Tensor, *counts: Tensor | None) -> Tensor:
    grouped = features.new_empty(indices.shape[0], features.shape[1], *indices.shape[1:])
    _launch(grouped, (features, None, None), indices, None, _ranges(features, indices, *counts), False)
    return grouped


def grouping_backward(
    grad_output: Tensor, features: Tensor, indices: Tensor, *counts: Tensor | None, exact: bool
) -> Tensor:
    sums = Sums(features.shape, features, largest(grad_output) * indices.numel() if exact else None)
    _launch(grad_output, sums.tensors, indices, None, _ranges(features, indices, *counts), True)
    return sums.total().to(features.dtype)


gather_points = backend.kernel("gather_points", dtypes=FLOATS)(grouping_operation.function)
fast_and_exact(grouping_operation, stand_ins=True)(grouping_backward)
fast_and_exact(gather_points, stand_ins=True)(grouping_backward)


@backend.kernel("three_interpolate", dtypes=FLOATS)
def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    output = features.new_empty(*features.shape[:2], indices.shape[1])
    _launch(output, (features, None, None), indices, weight, None, False)
    return output


@fast_and_exact(three_interpolate, stand_ins=True)
def three_interpolate_backward(
    grad_output: Tensor, features: Tensor, indices: Tensor, weight: Tensor, exact: bool
) -> Tensor:
    bound = largest(grad_output) * largest(weight) * indices.numel() if exact else None
    sums = Sums(features.shape, features, bound)
    _launch(grad_output, sums.tensors, indices, weight, None, True)
    return sums.total().to(features.dtype)


def _ranges(
    features: Tensor, indices: Tensor, counts: Tensor | None = None, index_counts: Tensor | None = None
) -> Tensor | None:
    if counts is None or index_counts is None:
        return None
    return cloud_ranges(counts, index_counts, len(indices), len(features))


def _launch(
    output: Tensor,
    table: tuple[Tensor, Tensor | None, Tensor | None],
    indices: Tensor,
    weight: Tensor | None,
    ranges: Tensor | None,
    is_backward: bool,
) -> None:
    """`table` is the features, or in backward the tensors of their `Sums`."""
    features, channels, positions = table[0], output.shape[1], math.prod(output.shape[2:])
    tile, columns = TILE_SIZES["group_points"], len(output) * positions
    sizes = channels, features.shape[-1], positions, columns
    constants = is_backward, tile.rows, tile.columns, index_type(3 * output.numel(), features.numel())
    programs = blocks(channels, tile.rows) * blocks(columns, tile.columns)
    _move[programs](output, *table, indices, weight, ranges, *sizes, *constants, num_warps=tile.warps)


@kernel
def _move(
    output: tl.tensor,
    table: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    indices: tl.tensor,
    weight: tl.tensor,
    ranges: tl.tensor,
    channels: tl.int32,
    points: tl.int32,
    positions: tl.int64,
    columns: tl.int64,
    IS_BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A tile's rows are channels, and its columns the positions of all groups, end to end."""
    across = tl.cdiv(columns, COLUMNS).to(tl.int32)
    channel = (tl.program_id(0) // across).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, run = column < columns.to(INDEX), positions.to(INDEX)
    mask, group = live & (channel < channels), column // run
    output += (group * channels + channel) * run + column % run
    if ranges is None:
        origin, stride, size = (group * channels + channel) * points, 1, points
    else:
        start = tl.load(ranges + 2 * group, live, 0).to(INDEX)
        origin, stride = start * channels + channel, channels
        size = tl.load(ranges + 2 * group + 1, live, 0).to(INDEX) - start
    values = load_widened(output, mask) if IS_BACKWARD else zero_sums((ROWS, COLUMNS), table)
    TERMS: tl.constexpr = 1 if weight is None else 3
    for term in tl.static_range(TERMS):
        index = tl.load(indices + column * TERMS + term, live, 0)
        valid = (index >= 0) & (index < size)
        at = origin + tl.where(valid, index, 0).to(INDEX) * stride
        if IS_BACKWARD:
            add_to(
                (table, integers, scale), at, _weighted(values, weight, 3 * column + term, live), mask & valid
            )
        else:
            # 0 pads every search, and so gives zeros even in an empty cloud.
            read = tl.where(valid | (index == 0), load_widened(table + at, mask & valid), float("nan"))
            read = _weighted(read, weight, 3 * column + term, live)
            values = read if term == 0 else values + read
    if not IS_BACKWARD:
        tl.store(output, values, mask)


@triton.jit
def _weighted(values: tl.tensor, weight: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if weight is not None:
        values *= tl.load(weight + at, mask, 0.0).to(values.dtype)
    return values
