"""What rotated boxes and quadrilaterals share. Each box becomes a shape once: a row that is ready to clip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.launch import Launcher, blocks
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


def prepared(
    launcher: Launcher, fields: int, boxes: Tensor, others: Tensor | None, columns: int, *options: int
) -> Tensor:
    """Return the float64 shapes of one list of boxes, or of two in one launch."""
    split, (block, _, warps) = boxes.numel() // columns, TILE_SIZES["prepare_boxes"]
    count = split if others is None else split + others.numel() // columns
    shapes = boxes.new_empty((count, fields), dtype=torch.float64)
    lists = boxes, boxes if others is None else others, split, count
    launcher[blocks(count, block)](shapes, *lists, block, *options, num_warps=warps)
    return shapes


@triton.jit
def load_column(lists: tl.tuple, box: tl.tensor, column: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    boxes, others, split, count = lists
    value = tl.load(boxes + box * COLUMNS + column, box < split, other=1.0)
    other = tl.load(others + (box - split) * COLUMNS + column, (box >= split) & (box < count), other=1.0)
    return tl.where(box < split, value.to(tl.float64), other.to(tl.float64))


@triton.jit
def clamped(value: tl.tensor) -> tl.tensor:
    """Clamp to 0..1. NaN gives 0."""
    return tl.where(value > 0, tl.minimum(value, 1.0), 0.0)
