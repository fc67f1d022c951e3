"""Overlaps and suppression of 3D boxes, on the kernels of their footprints.

A box is x, y, z of its centre, dx, dy, dz, and the yaw in radians from +x toward +y. One with a side that is
not positive overlaps nothing. There are no gradients: for a loss, see `diff_iou_rotated_3d`.
"""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from mmops.ops._boxes import check_boxes_and_scores
from mmops.ops._checks import as_int, check_tensor
from mmops.ops.box_iou_rotated import box_iou_rotated
from mmops.ops.nms import nms
from mmops.ops.nms_rotated import nms_rotated

__all__ = [
    "boxes_iou3d",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "nms3d",
    "nms3d_normal",
    "nms_bev",
    "nms_normal_bev",
]


def _widened(boxes: Tensor) -> Tensor:
    return boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))


def _footprints(boxes: Tensor) -> Tensor:
    """Return rotated boxes. Two negative sides must not make a positive area."""
    return torch.cat([boxes[:, :2], boxes[:, 3:5].clamp(min=0), boxes[:, 6:]], dim=1)


def _checked_pair(boxes_a: Tensor, boxes_b: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    check_tensor("boxes_a", boxes_a, ("N", columns))
    check_tensor("boxes_b", boxes_b, ("M", columns), beside=boxes_a)
    return _widened(boxes_a), _widened(boxes_b)


def _shared_areas(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    first = _footprints(boxes_a)
    return box_iou_rotated(first, _footprints(boxes_b), "iof").mul_(first[:, 2:3] * first[:, 3:4])


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the area that the footprints of boxes `(N, 7)` and `(M, 7)` share, `(N, M)`."""
    return _shared_areas(*_checked_pair(boxes_a, boxes_b, 7)).to(boxes_a.dtype)


def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the IoU of the volumes of boxes `(N, 7)` and `(M, 7)`, `(N, M)`. z is a box's centre.

    It is always in 0..1, but NaN for a box with a NaN or an infinity.
    """
    # Adding `0 * sum` turns all of a box that is not finite into NaN.
    a, b = [each + (each * 0).sum(1, keepdim=True) for each in _checked_pair(boxes_a, boxes_b, 7)]
    sides_a, sides_b = a[:, 3:6].clamp(min=0), b[:, 3:6].clamp(min=0)
    height_a, height_b = sides_a[:, 2:], sides_b[:, 2]
    heights = (a[:, 2:3] - b[:, 2]).abs_().neg_().add_(height_a / 2).add_(height_b / 2)
    shared = _shared_areas(a, b).mul_(heights.clamp_(max=height_a).clamp_(max=height_b).clamp_(min=0))
    union = (sides_a.prod(1, keepdim=True) + sides_b.prod(1)).sub_(shared)
    return shared.div_(union.clamp_(min=torch.finfo(union.dtype).tiny)).clamp_(max=1).to(boxes_a.dtype)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Suppress boxes by the IoU of their footprints, as `nms_rotated` does. Height never counts.

    Args:
        boxes: `(N, 7)`: x, y, z, dx, dy, dz, yaw.
        scores: `(N,)`.
        iou_threshold: Suppress where the IoU is greater than this.

    Returns:
        The int64 indices of the kept boxes, by falling score.
    """
    check_boxes_and_scores(boxes, scores, 7)
    return nms_rotated(_footprints(boxes.detach()), scores, iou_threshold)[1]


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """As `nms3d`, with every yaw taken for 0."""
    check_boxes_and_scores(boxes, scores, 7)
    centres, sides, _ = _footprints(_widened(boxes)).split(2, dim=1)
    return nms(torch.cat([centres - sides / 2, centres + sides / 2], dim=1), scores, iou_threshold)[1]


def _warn_deprecated(name: str, successor: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"{name} is deprecated; use {successor}", DeprecationWarning, stacklevel=3)


def _from_corners(boxes: Tensor) -> Tensor:
    low, high, yaw = boxes.split(2, dim=1)
    return torch.cat([(low + high) / 2, (high - low).clamp(min=0), yaw], dim=1)


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Deprecated: `box_iou_rotated` of boxes given as x1, y1, x2, y2 before turning, and yaw."""
    _warn_deprecated("boxes_iou_bev", "box_iou_rotated")
    a, b = _checked_pair(boxes_a, boxes_b, 5)
    return box_iou_rotated(_from_corners(a), _from_corners(b)).to(boxes_a.dtype)


def nms_bev(
    boxes: Tensor,
    scores: Tensor,
    thresh: float,
    pre_max_size: int | None = None,
    post_max_size: int | None = None,
) -> Tensor:
    """Deprecated: the indices that `nms_rotated` keeps of boxes given as x1, y1, x2, y2, yaw.

    Only the best `pre_max_size` boxes take part, and only the best `post_max_size` are returned.
    """
    _warn_deprecated("nms_bev", "nms_rotated")
    check_boxes_and_scores(boxes, scores, 5)
    before = None if pre_max_size is None else as_int("pre_max_size", pre_max_size, 0)
    after = None if post_max_size is None else as_int("post_max_size", post_max_size, 0)
    best = scores.argsort(descending=True, stable=True)[:before]
    return best[nms_rotated(_from_corners(_widened(boxes)[best]), scores[best], thresh)[1][:after]]


def nms_normal_bev(boxes: Tensor, scores: Tensor, thresh: float) -> Tensor:
    """Deprecated: the indices that `nms` keeps of boxes given as x1, y1, x2, y2 and an ignored yaw."""
    _warn_deprecated("nms_normal_bev", "nms")
    check_boxes_and_scores(boxes, scores, 5)
    return nms(boxes[:, :4], scores, thresh)[1]
