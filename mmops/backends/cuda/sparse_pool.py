"""Sparse max pooling. Both passes gather, so that a program owns the tile that it writes."""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, Launcher, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("sparse_max_pool", dtypes=FLOATS)
def sparse_max_pool(features: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return _gathered(_pool, sources, features)


@sparse_max_pool.backward(deterministic=True)
def sparse_max_pool_backward(
    grad_output: Tensor, features: Tensor, sources: Tensor, targets: Tensor
) -> Tensor:
    """The maxima are found again, so that the next layer may overwrite them."""
    return _gathered(_differentiate, targets, grad_output, _gathered(_pool, sources, features), features)


def _gathered(launcher: Launcher, table: Tensor, linked: Tensor, *others: Tensor) -> Tensor:
    """Return a row for each column of `table`, whose entries name rows of `linked`."""
    (taps, count), channels, (rows, columns, warps) = table.shape, linked.shape[1], TILE_SIZES["sparse_pool"]
    result, programs = linked.new_empty(count, channels), blocks(count, rows) * blocks(channels, columns)
    sizes = taps, count, len(linked), channels
    launcher[programs](result, linked, *others, table, *sizes, rows, columns, num_warps=warps, **NO_SPILLS)
    return result


@triton.jit
def _own_tile(channels: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(channels, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row[:, None], (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@kernel
def _pool(
    output: tl.tensor,
    features: tl.tensor,
    sources: tl.tensor,
    taps: tl.int32,
    rows: tl.int32,
    in_rows: tl.int32,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, channel = _own_tile(channels, ROWS, COLUMNS)
    largest, highest = zero_sums([ROWS, COLUMNS], features) - float("inf"), tl.full([ROWS, 1], -1, tl.int32)
    tap = tl.full((), 0, tl.int64)
    while tap < taps:
        source = tl.load(sources + tap * rows + row, row < rows, other=-1)
        is_linked = (source >= 0) & (source < in_rows) & (channel < channels)
        values = load_widened(features + source.to(tl.int64) * channels + channel, is_linked)
        largest = tl.where(is_linked & ((values > largest) | (values != values)), values, largest)
        highest, tap = tl.maximum(highest, source), tap + 1
    largest = tl.where(highest >= in_rows, float("nan"), tl.where(highest < 0, 0.0, largest))
    tl.store(output + row * channels + channel, largest, (row < rows) & (channel < channels))


@kernel
def _differentiate(
    grad_features: tl.tensor,
    grad_output: tl.tensor,
    output: tl.tensor,
    features: tl.tensor,
    targets: tl.tensor,
    taps: tl.int32,
    rows: tl.int32,
    out_rows: tl.int32,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, channel = _own_tile(channels, ROWS, COLUMNS)
    inside = (row < rows) & (channel < channels)
    own, sums = (
        load_widened(features + row * channels + channel, inside),
        zero_sums([ROWS, COLUMNS], features),
    )
    tap = tl.full((), 0, tl.int64)
    while tap < taps:
        target = tl.load(targets + tap * rows + row, row < rows, other=-1)
        is_linked, at = inside & (target >= 0) & (target < out_rows), target.to(tl.int64) * channels + channel
        is_largest = own - load_widened(output + at, is_linked) == 0
        sums += tl.where(is_largest, load_widened(grad_output + at, is_linked), 0.0)
        tap += 1
    tl.store(grad_features + row * channels + channel, sums, inside)
