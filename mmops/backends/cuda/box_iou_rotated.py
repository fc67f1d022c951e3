"""Overlaps of rotated boxes and of quadrilaterals.

Their tiles are small, since one whose pairs are all far apart is not clipped.
"""

import torch
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes import quadrilaterals, rotated
from mmops.backends.cuda._boxes.pairs import measure_pairs
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("box_iou_rotated", dtypes=FLOATS)
def box_iou_rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    shapes, rows, iof = rotated.prepare(bboxes1, clockwise, bboxes2), bboxes1.numel() // 5, mode == "iof"
    # A small box's share in a far larger one is not known to float32's precision.
    work = torch.float64 if iof else bboxes1.dtype
    result = bboxes1.new_empty((rows,) if aligned else (rows, bboxes2.shape[0]))
    return measure_pairs(result, shapes, shapes, rotated.measure, rows, work, iof, "box_iou_rotated")


@backend.kernel("box_iou_quadri", dtypes=FLOATS)
def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool) -> Tensor:
    shapes, rows = quadrilaterals.prepare(bboxes1, bboxes2), bboxes1.shape[0]
    result = bboxes1.new_empty((rows,) if aligned else (rows, bboxes2.shape[0]))
    return measure_pairs(
        result, shapes, shapes, quadrilaterals.measure, rows, bboxes1.dtype, mode == "iof", "box_iou_quadri"
    )
