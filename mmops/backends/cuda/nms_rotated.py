"""Non-maximum suppression of rotated boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import INTERPRETED, backend
from mmops.backends.cuda._boxes.rotated import FIELDS, overlap, prepare
from mmops.backends.cuda._boxes.suppression import suppress
from mmops.backends.cuda._runtime.arithmetic import scalar_like
from mmops.backends.cuda._runtime.launch import FLOATS

# The interpreter takes as long for a small tile as for a large one.
_PAIRS_PER_THREAD = 32 if INTERPRETED else 2


@backend.kernel("nms_rotated", dtypes=FLOATS)
def nms_rotated(
    dets: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float, max_num: int, clockwise: bool
) -> Tensor:
    overlaps = _overlaps_in_float64 if dets.dtype == torch.float64 else _overlaps_in_float32
    shapes = prepare(dets, clockwise)
    return suppress(
        shapes, scores, labels, overlaps, iou_threshold, max_num=max_num, pairs_per_thread=_PAIRS_PER_THREAD
    )


@triton.jit
def _overlaps_in_float32(
    shapes: tl.tensor, earlier: tl.tensor, later: tl.tensor, iou_threshold: tl.float64, unused: tl.int32
) -> tl.tensor:
    iou = overlap(shapes + earlier * FIELDS, shapes + later * FIELDS, tl.float32, False)
    return iou > scalar_like(iou_threshold, iou)


@triton.jit
def _overlaps_in_float64(
    shapes: tl.tensor, earlier: tl.tensor, later: tl.tensor, iou_threshold: tl.float64, unused: tl.int32
) -> tl.tensor:
    iou = overlap(shapes + earlier * FIELDS, shapes + later * FIELDS, tl.float64, False)
    return iou > scalar_like(iou_threshold, iou)
