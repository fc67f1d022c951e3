"""Measuring every pair of two lists of boxes, or the pairs in the same row, for any kind of box."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.launch import NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

WORK_TYPES = {torch.float32: tl.float32, torch.float64: tl.float64}


def measure_pairs(
    result: Tensor,
    first: Tensor,
    second: Tensor,
    measure: triton.JITFunction,
    option: int,
    work: torch.dtype,
    iof: bool,
    tile: str,
) -> Tensor:
    """Fill and return `result`, which is `(rows, columns)`, or `(rows,)` for aligned boxes.

    Args:
        measure: A step `(first, second, row, column, option, WORK, IOF)`. It gets int64 indices that are all
            valid, and broadcast, and returns overlaps in the dtype `work`.
        tile: The row of `TILE_SIZES` for all pairs.
    """
    if result.dim() == 1:
        count, (block, _, warps) = result.shape[0], TILE_SIZES["aligned_overlaps"]
        _measure_aligned[blocks(count, block)](
            result,
            first,
            second,
            count,
            option,
            measure,
            WORK_TYPES[work],
            iof,
            block,
            num_warps=warps,
            **NO_SPILLS,
        )
    else:
        (rows, columns), (height, width, warps) = result.shape, TILE_SIZES[tile]
        _measure_all[blocks(rows, height) * blocks(columns, width)](
            result,
            first,
            second,
            rows,
            columns,
            option,
            measure,
            WORK_TYPES[work],
            iof,
            height,
            width,
            num_warps=warps,
            **NO_SPILLS,
        )
    return result


@kernel
def _measure_aligned(
    result: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.int64,
    option: tl.int64,
    measure: tl.constexpr,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    box = tl.minimum(row, rows - 1)
    tl.store(result + row, measure(first, second, box, box, option, WORK, IOF), row < rows)


@kernel
def _measure_all(
    result: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    option: tl.int64,
    measure: tl.constexpr,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS).to(tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = measure(
        first, second, tl.minimum(row, rows - 1), tl.minimum(column, columns - 1), option, WORK, IOF
    )
    tl.store(result + row * columns + column, values, (row < rows) & (column < columns))
