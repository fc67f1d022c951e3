"""Non-maximum suppression of axis-aligned boxes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.suppression import suppress
from mmops.backends.cuda._runtime.arithmetic import divided, scalar_like
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("nms", dtypes=FLOATS)
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return suppress(boxes, scores, None, _overlaps, *options)


@backend.kernel("batched_nms", dtypes=FLOATS)
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, *options: Any) -> Tensor:
    return suppress(boxes, scores, idxs, _overlaps, *options)


@triton.jit
def _overlaps(
    boxes: tl.tensor, earlier: tl.tensor, later: tl.tensor, iou_threshold: tl.float64, offset: tl.int32
) -> tl.tensor:
    """A NaN corner makes the area NaN, and so the box overlaps nothing."""
    width_a, width_b, shared_width = _sides(boxes + 4 * earlier, boxes + 4 * later, offset)
    height_a, height_b, shared_height = _sides(boxes + 4 * earlier + 1, boxes + 4 * later + 1, offset)
    shared = shared_width * shared_height
    union = width_a * height_a + width_b * height_b - shared
    # Most pairs share nothing, and a GPU's exact division takes its slow path for a zero.
    iou = divided(tl.where(shared > 0, shared, 1.0), union)
    return (shared > 0) & (iou > scalar_like(iou_threshold, iou))


@triton.jit
def _sides(a: tl.tensor, b: tl.tensor, offset: tl.int32) -> tl.tuple:
    """Return the lengths, along one axis, of two boxes and of their intersection."""
    low_a, high_a, low_b, high_b = tl.load(a), tl.load(a + 2), tl.load(b), tl.load(b + 2)
    shared = tl.minimum(high_a, high_b) - tl.maximum(low_a, low_b) + offset
    return high_a - low_a + offset, high_b - low_b + offset, tl.maximum(shared, 0.0)
