"""The IoU of rotated boxes, with a gradient, for losses (Zhou et al., IoU Loss for 2D/3D Detection, 2019)."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops._checks import check_tensor

__all__ = ["box2corners", "diff_iou_rotated_2d", "diff_iou_rotated_3d", "oriented_box_intersection_2d"]


def _check(box1: Tensor, box2: Tensor) -> None:
    check_tensor("box1", box1, ("B", "N", 5))
    check_tensor("box2", box2, box1.shape, beside=box1)


_op = TensorOp(
    "diff_iou_rotated_2d",
    family="diff_iou_rotated",
    tensors=[coordinate("box1", "???", grad=True), coordinate("box2", "???", grad=True)],
    output=Output("??", like="box1"),
    shape=lambda box1, box2: box1.shape[:2],
    check=_check,
)


def _check_corners(corners1: Tensor, corners2: Tensor) -> None:
    check_tensor("corners1", corners1, ("B", "N", 4, 2))
    check_tensor("corners2", corners2, corners1.shape, beside=corners1)


_intersection = TensorOp(
    "oriented_box_intersection_2d",
    family="box_intersection",
    tensors=[coordinate("corners1", "????", grad=True), coordinate("corners2", "????", grad=True)],
    output=(Output("??", like="corners1"), Output("????", like="corners1", grad=True)),
    shape=lambda corners1, corners2: (corners1.shape[:2], (*corners1.shape[:2], 9, 2)),
    check=_check_corners,
)


@_op.function
def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Return the IoU of each rotated box with its partner, as `box_iou_rotated` does, with a gradient.

    Where two sides coincide, the gradient is the mean of those on either side: 0 for identical boxes.

    Args:
        box1: `(B, N, 5)`: cx, cy, w, h, radians. A positive angle turns the x axis towards the y axis.
        box2: `(B, N, 5)`.

    Returns:
        `(B, N)`, in the dtype of `box1`.
    """
    return _op(box1, box2)


@takes_layouts("??", box3d1="???", box3d2="???")
def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """As `diff_iou_rotated_2d`, for boxes that are turned about the z axis.

    Args:
        box3d1: `(B, N, 7)`: the centre's x, y, z, the sizes along those axes before turning, radians.
        box3d2: `(B, N, 7)`.
    """
    check_tensor("box3d1", box3d1, ("B", "N", 7))
    check_tensor("box3d2", box3d2, box3d1.shape, beside=box3d1)
    dtype = torch.promote_types(torch.promote_types(box3d1.dtype, box3d2.dtype), torch.float32)
    boxes = torch.stack([box3d1.to(dtype), box3d2.to(dtype)])
    x, y, z, w, h, length, angle = boxes.unbind(-1)
    footprints = torch.stack([x, y, w, h, angle], dim=-1)
    flat_iou = _op(footprints[0], footprints[1])

    # Sizes count as shares of the larger box's, so that no volume overflows.
    sizes = torch.stack([w, h, length])
    largest = sizes.detach().abs().amax(1, keepdim=True)
    largest = largest.where(largest > 0, 1)
    w, h, length = (sizes / largest).unbind()
    areas = w * h
    shared_area = areas.sum(0) * flat_iou / (1 + flat_iou)
    rise, half = (z[1] - z[0]) / largest[2, 0], length / 2
    shared_length = torch.minimum(half[0], rise + half[1]) - torch.maximum(-half[0], rise - half[1])
    shared = shared_area * shared_length.clamp(min=0)
    union = (areas * length).sum(0) - shared
    iou = shared / union.where(union > torch.finfo(dtype).tiny ** 0.5, 1)
    # Rounding may pass 1. Clamping would lose the gradient there.
    iou = iou - (iou.detach() - 1).clamp(min=0)
    return iou.where(boxes.isfinite().all(-1).all(0), torch.nan).to(box3d1.dtype)


@takes_layouts("????", box="???")
def box2corners(box: Tensor) -> Tensor:
    """Return the corners of rotated boxes: (+w, +h), (-w, +h), (-w, -h), (+w, -h), halved and turned.

    Args:
        box: `(B, N, 5)`, as for `diff_iou_rotated_2d`.

    Returns:
        `(B, N, 4, 2)`, in the dtype of `box`.
    """
    check_tensor("box", box, ("B", "N", 5))
    x, y, w, h, angle = box.to(torch.promote_types(box.dtype, torch.float32)).unbind(2)
    cos, sin = angle.cos() / 2, angle.sin() / 2
    wx, wy, hx, hy = w * cos, w * sin, h * sin, h * cos
    ax, ay, bx, by = wx - hx, wy + hy, wx + hx, wy - hy
    corners = torch.stack([x + ax, y + ay, x - bx, y - by, x - ax, y - ay, x + bx, y + by], dim=2)
    return corners.unflatten(2, (4, 2)).to(box.dtype)


@_intersection.function
def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    """Return the area and the outline of each box's overlap with its partner. Both have gradients.

    Boxes that are apart, only touch or have no area give zeros, and a NaN or an infinity gives NaN. Where two
    sides coincide, that of `corners1` gets the gradient.

    Args:
        corners1: `(B, N, 4, 2)`: the corners of boxes, or of any convex quadrilaterals, either way round.
        corners2: `(B, N, 4, 2)`.

    Returns:
        The areas, `(B, N)`, in the dtype of `corners1`.
        The vertices, `(B, N, 9, 2)`: by their angle about their mean, from +x toward +y, then the first
            again, then zeros.
    """
    return _intersection(corners1, corners2)
