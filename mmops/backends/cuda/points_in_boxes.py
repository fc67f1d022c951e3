"""Points in boxes. A program keeps a block of points in registers, and passes the boxes over it."""

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.containment import load_box, load_points, locate, prepare
from mmops.backends.cuda._runtime.launch import blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_DTYPES = (torch.float32, torch.float64)


@backend.kernel("points_in_boxes_part", dtypes=_DTYPES)
def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    return _marked(points.new_empty(points.shape[:2], dtype=torch.int32), points, boxes)


@backend.kernel("points_in_boxes_all", dtypes=_DTYPES)
def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    return _marked(points.new_empty((*points.shape[:2], boxes.shape[1]), dtype=torch.int32), points, boxes)


def _marked(result: Tensor, points: Tensor, boxes: Tensor) -> Tensor:
    (batch, count, _), (block, width, warps) = points.shape, TILE_SIZES["points_in_boxes"]
    prepared, sizes = prepare(boxes, points), (count, boxes.shape[1])
    _mark[batch * blocks(count, block)](
        result, points.to(prepared.dtype), prepared, *sizes, result.dim() == 3, block, width, num_warps=warps
    )
    return result


@kernel
def _mark(
    result: tl.tensor,
    points: tl.tensor,
    prepared: tl.tensor,
    count: tl.int64,
    boxes: tl.int32,
    EVERY_BOX: tl.constexpr,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    per_cloud = tl.cdiv(count, POINTS)
    cloud, within = (
        tl.program_id(0) // per_cloud,
        tl.program_id(0) % per_cloud * POINTS + tl.arange(0, POINTS),
    )
    point, real = cloud * count + within, within < count
    x, y, z = load_points(points, point[:, None], real[:, None])
    firsts = tl.zeros((POINTS, BOXES), tl.int32) + boxes
    start = 0
    while start < boxes:
        # Lanes past the end repeat the last box.
        lane = start + tl.arange(0, BOXES)[None, :]
        box = tl.minimum(lane, boxes - 1)
        inside, _, _ = locate(x, y, z, load_box(prepared, cloud * boxes + box))
        if EVERY_BOX:
            tl.store(
                result + point[:, None] * boxes + lane, inside.to(tl.int32), real[:, None] & (lane < boxes)
            )
        else:
            firsts = tl.where(inside, tl.minimum(firsts, box), firsts)
        start += BOXES
    if not EVERY_BOX:
        first = tl.min(firsts, 1)
        tl.store(result + point, tl.where(first < boxes, first, -1), real)
