"""Sparse convolution as a masked implicit GEMM: a tile's rows are gathered straight into `tl.dot`.

A program owns a tile of the output, and skips the taps that link none of its rows. The features' gradient
is the same product along `targets`. The weight's is summed over fixed runs of rows. There are no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops._versions import allows_tf32
from mmops.backends.cuda import INTERPRETED, backend
from mmops.backends.cuda._runtime.arithmetic import widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, block_for, blocks, kernel, summed_dtype
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_LEAST_SIDE = 16  # Of an operand of `tl.dot`.
# The weight's gradient is split into runs of rows until it has about so many programs.
_PROGRAMS, _LEAST_RUN = 1024, 512
_WIDENS = tl.constexpr(INTERPRETED)  # The interpreter multiplies bfloat16 wrongly.


@backend.kernel("sparse_convolution", dtypes=FLOATS)
def sparse_convolution(features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return _product(features, weight, sources)


@sparse_convolution.backward(deterministic=True)
def sparse_convolution_backward(
    grad_output: Tensor,
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    needs_grad: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    return (
        _product(grad_output, weight.transpose(1, 2).contiguous(), targets) if needs_grad[0] else None,
        _weight_gradient(grad_output, features, sources) if needs_grad[1] else None,
    )


def _arithmetic(features: Tensor) -> tuple[str, int]:
    """Return the precision of `tl.dot`, and how deep one product may be without running out of registers."""
    if features.dtype == torch.float32 and allows_tf32():
        return "tf32", 32
    return "ieee", {2: 32, 4: 16, 8: 4}[features.itemsize]


def _side(count: int, largest: int) -> int:
    return block_for(count, largest, _LEAST_SIDE)


def _product(features: Tensor, weight: Tensor, sources: Tensor) -> Tensor:
    (taps, depth, width), out_rows = weight.shape, sources.shape[1]
    (rows, columns, warps), (precision, deepest) = TILE_SIZES["sparse_convolution"], _arithmetic(features)
    tile = max(rows, _LEAST_SIDE), _side(width, columns), min(_side(depth, deepest), deepest)
    output, programs = features.new_empty(out_rows, width), blocks(out_rows, tile[0]) * blocks(width, tile[1])
    arguments = features, weight, sources, taps, len(features), out_rows, depth, width
    _convolve[programs](output, *arguments, *tile, precision, num_warps=warps, **NO_SPILLS)
    return output


def _weight_gradient(grad_output: Tensor, features: Tensor, sources: Tensor) -> Tensor:
    (taps, out_rows), depth, width = sources.shape, features.shape[1], grad_output.shape[1]
    (rows, columns, warps), (precision, step) = TILE_SIZES["sparse_weight_gradient"], _arithmetic(features)
    tile = _side(depth, rows), _side(width, columns), step
    tiles = taps * blocks(depth, tile[0]) * blocks(width, tile[1])
    run = max(blocks(out_rows, blocks(_PROGRAMS, tiles)), _LEAST_RUN)
    partials = features.new_empty(blocks(out_rows, run), taps, depth, width, dtype=summed_dtype(features))
    arguments = features, grad_output, sources, taps, len(features), out_rows, run, depth, width
    launch = _differentiate_weight[len(partials) * tiles]
    launch(partials, *arguments, *tile, precision, num_warps=warps, **NO_SPILLS)
    return partials.sum(0).to(features.dtype)


@triton.jit
def _add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _WIDENS:
        left, right = widened(left), widened(right)
    if left.dtype.primitive_bitwidth == 64:  # Triton 3.4 has no `tl.dot` for it.
        sums += tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    return sums


@kernel
def _convolve(
    output: tl.tensor,
    features: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    taps: tl.int32,
    in_rows: tl.int32,
    out_rows: tl.int32,
    depth: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums, highest = zero_sums([ROWS, COLUMNS], features), tl.full([ROWS], -1, tl.int32)
    tap = tl.full((), 0, tl.int64)
    while tap < taps:
        source = tl.load(sources + tap * out_rows + row, row < out_rows, other=-1)
        highest = tl.maximum(highest, source)
        if tl.max(source) >= 0:
            is_linked = ((source >= 0) & (source < in_rows))[:, None]
            inputs, first = features + source.to(tl.int64)[:, None] * depth, 0
            while first < depth:
                channel = tl.multiple_of(first, DEPTH) + tl.arange(0, DEPTH)
                left = tl.load(inputs + channel[None, :], is_linked & (channel < depth)[None, :], other=0.0)
                weights = weight + (tap * depth + channel[:, None]) * width + column
                right = tl.load(weights, (channel < depth)[:, None] & (column < width), other=0.0)
                sums = _add_product(sums, left, right, PRECISION)
                first += DEPTH
        tap += 1
    sums = tl.where((highest >= in_rows)[:, None], float("nan"), sums)
    tl.store(output + row[:, None] * width + column, sums, (row < out_rows)[:, None] & (column < width))


@kernel
def _differentiate_weight(
    partials: tl.tensor,
    features: tl.tensor,
    grad_output: tl.tensor,
    sources: tl.tensor,
    taps: tl.int32,
    in_rows: tl.int32,
    out_rows: tl.int32,
    run: tl.int32,
    depth: int,
    width: int,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums one tile of one tap over one `run` of the output rows."""
    down, across = tl.cdiv(depth, CHANNELS), tl.cdiv(width, COLUMNS)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    channel = tl.program_id(0) // across % down * CHANNELS + tl.arange(0, CHANNELS)
    matrix = (tl.program_id(0) // across // down).to(tl.int64)
    tap_sources, first = sources + matrix % taps * out_rows, matrix // taps * run
    sums, end = zero_sums([CHANNELS, COLUMNS], features), tl.minimum(first + run, out_rows)
    while first < end:
        row = first + tl.arange(0, ROWS)
        source = tl.load(tap_sources + row, row < end, other=-1)
        if tl.max(source) >= 0:
            is_linked = ((source >= 0) & (source < in_rows))[:, None]
            inputs = features + source.to(tl.int64)[:, None] * depth + channel[None, :]
            left = tl.load(inputs, is_linked & (channel < depth)[None, :], other=0.0)
            right = tl.load(grad_output + row[:, None] * width + column, is_linked & (column < width), 0.0)
            sums = _add_product(sums, tl.trans(left), right, PRECISION)
        first += ROWS
    inside = (channel < depth)[:, None] & (column < width)
    tl.store(partials + (matrix * depth + channel[:, None]) * width + column, sums, inside)
