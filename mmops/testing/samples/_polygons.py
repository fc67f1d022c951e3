"""Rotated boxes and quadrilaterals that several ops' samples share."""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor

from mmops.testing.sample import Make

NO_AREA = [[3, 4, 0, 0, 0.5], [3, 4, 6, 0, 1], [3, 4, -6, 2, 0]]
NOT_FINITE = [[nan, 4, 6, 2, 0], [3, 4, inf, 2, 0], [3, 4, 6, 2, -inf]]


def rotated_boxes(make: Make, count: int, field: float = 30) -> Tensor:
    """Draw float64 boxes on the host, many of which overlap."""
    centres = make.uniform(count, 2, low=-field / 2, high=field / 2)
    return torch.cat(
        [centres, make.uniform(count, 2, low=4, high=24), make.uniform(count, 1, low=-4, high=4)], 1
    )


def corners_of(boxes: Tensor) -> Tensor:
    """Return rotated boxes, `(N, 5)`, as quadrilaterals, `(N, 8)`."""
    cx, cy, w, h, angle = boxes.unsqueeze(2).unbind(1)
    u, v = w * boxes.new_tensor([-0.5, 0.5, 0.5, -0.5]), h * boxes.new_tensor([-0.5, -0.5, 0.5, 0.5])
    x, y = cx + (u * angle.cos() - v * angle.sin()), cy + (u * angle.sin() + v * angle.cos())
    return torch.stack([x, y], dim=2).flatten(1)


def quadrilaterals(make: Make, count: int, field: float = 30) -> Tensor:
    """Draw them as `rotated_boxes` does. Some are not convex."""
    return corners_of(rotated_boxes(make, count, field)) + make.uniform(count, 8, low=-4, high=4)


def point_sets(make: Make, count: int, field: float = 30) -> Tensor:
    """Draw `(count, 18)` float64 on the host: nine points round each centre."""
    centres = make.uniform(count, 1, 2, low=-field / 2, high=field / 2)
    return (centres + 5 * make.normal(count, 9, 2)).flatten(1)


def nine(*coordinates: float) -> list[float]:
    """Repeat a few points until they are a point set."""
    return [*coordinates * 9][:18]
