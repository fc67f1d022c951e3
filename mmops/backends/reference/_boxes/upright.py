"""Areas of axis-aligned boxes. The boxes are `(..., 4)`, and broadcast."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def area(boxes: Tensor, offset: int) -> Tensor:
    """Return the area, or NaN if a corner is not finite."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return ((x2 - x1 + offset) * (y2 - y1 + offset)).masked_fill(~boxes.isfinite().all(-1), math.nan)


def intersection(a: Tensor, b: Tensor, offset: int) -> Tensor:
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0]) + offset
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1]) + offset
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor, offset: int) -> Tensor:
    """Return the intersection over the union. Where that is undefined it is NaN, and passes no threshold."""
    shared = intersection(a, b, offset)
    return shared / (area(a, offset) + area(b, offset) - shared)
