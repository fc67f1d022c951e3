"""Overlaps of rotated boxes."""

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.rotated import FIELDS, overlap, prepare
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, kernel

_ROWS, _COLUMNS, _ALIGNED = 8, 32, 128


@backend.kernel("box_iou_rotated", dtypes=FLOATS)
def box_iou_rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    first, second = prepare(bboxes1, clockwise), prepare(bboxes2, clockwise)
    rows, columns, iof = len(first), len(second), mode == "iof"
    # A small box's share in a far larger one is not known to float32's precision.
    work = tl.float64 if iof or bboxes1.dtype == torch.float64 else tl.float32
    result = bboxes1.new_empty((rows,) if aligned else (rows, columns))
    if aligned:
        _compare_aligned[blocks(rows, _ALIGNED)](result, first, second, rows, work, iof, _ALIGNED)
    else:
        tiles = blocks(rows, _ROWS) * blocks(columns, _COLUMNS)
        _compare_all[tiles](result, first, second, rows, columns, work, iof, _ROWS, _COLUMNS)
    return result


@kernel
def _compare_aligned(
    result: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    shape = tl.minimum(row, rows - 1) * FIELDS
    tl.store(result + row, overlap(first + shape, second + shape, WORK, IOF), row < rows)


@kernel
def _compare_all(
    result: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Tiles are small, since one whose pairs are all far apart is not clipped."""
    across = tl.cdiv(columns, COLUMNS).to(tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, second = (
        first + tl.minimum(row, rows - 1) * FIELDS,
        second + tl.minimum(column, columns - 1) * FIELDS,
    )
    tl.store(
        result + row * columns + column, overlap(first, second, WORK, IOF), (row < rows) & (column < columns)
    )
