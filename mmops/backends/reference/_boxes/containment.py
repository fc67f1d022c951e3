"""Whether points lie in 3D boxes, and where."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference._boxes.polygons import widened


class Located(NamedTuple):
    """Each field is `(T, N)`. The offsets are from the centre of a box's bottom, along the box's axes."""

    inside: Tensor
    along: Tensor
    across: Tensor
    up: Tensor


def locate(points: Tensor, boxes: Tensor) -> Located:
    """Compare points `(N, 3)` with boxes `(T, 7)`, in the wider of their dtypes."""
    boxes = boxes.to(torch.promote_types(points.dtype, boxes.dtype))
    x, y, bottom, dx, dy, dz, yaw = boxes[:, :, None].unbind(1)
    # Rounded from float64, these are the same in every library.
    cos, sin = widened(yaw).cos().to(yaw.dtype), widened(yaw).sin().to(yaw.dtype)
    east, north, z = points[:, 0] - x, points[:, 1] - y, points[:, 2]
    along, across = east * cos + north * sin, north * cos - east * sin
    inside = (along.abs() < dx / 2) & (across.abs() < dy / 2) & (z >= bottom) & (z <= bottom + dz)
    return Located(inside & boxes.isfinite().all(1, keepdim=True), along, across, z - bottom)
