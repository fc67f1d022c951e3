"""Synthetic LiDAR scans: beams cast on flat ground, cars, and other things of a box's shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.ops import nms3d, points_in_boxes_all

REACH = 19.2  # Scenes span so many metres each way from the sensor.
FEWEST_POINTS = 10  # A car that is hidden but for fewer points is left out of the truth.
GROUND = -2.2  # The sensor is on the roof of a van.
# The sides of a car, a pedestrian, a cyclist, a wall and a kiosk, and how many of each are tried.
_SIDES = torch.tensor([[4.2, 1.8, 1.5], [0.6, 0.6, 1.7], [1.8, 0.6, 1.7], [6, 0.3, 2.6], [2.2, 2.2, 2.6]])
_COUNTS = torch.tensor([12, 5, 3, 2, 1])


class Scan(NamedTuple):
    """Points `(N, 3)`, and cars `(T, 7)`: x, y, z of the bottom, length, width, height, yaw."""

    points: Tensor
    cars: Tensor


def random_scan() -> Scan:
    kinds = torch.repeat_interleave(_COUNTS)
    count = len(kinds)
    places = torch.polar(torch.empty(count).uniform_(5, REACH - 2.5), torch.rand(count) * math.tau)
    sides = _SIDES[kinds] * torch.empty(count, 3).uniform_(0.85, 1.15)
    columns = torch.view_as_real(places), torch.full((count,), GROUND), sides, torch.rand(count) * math.pi
    boxes = torch.column_stack(columns)
    apart = nms3d(_grown(boxes, 0.6), torch.rand(count), 0.0)

    points, cars = _cast_beams(boxes[apart]), boxes[apart][kinds[apart] == 0]
    hits = points_in_boxes_all(points[None, points[:, 2] > GROUND + 0.1], _grown(cars, 0.2)[None])[0].sum(0)
    return Scan(points, cars[hits >= FEWEST_POINTS])


def _grown(boxes: Tensor, margin: float) -> Tensor:
    return boxes + torch.tensor([0, 0, 0, margin, margin, margin, 0])


def _cast_beams(boxes: Tensor) -> Tensor:
    """Return where each of 32 x 360 beams first meets a box or the ground, with 2 cm of noise."""
    slopes = torch.linspace(-0.4, 0.03, 32)[:, None]
    bearings = (torch.arange(360) + torch.rand(())) * math.tau / 360
    # On a box's own axes, a beam is inside while it is between all three pairs of faces.
    sensor = torch.view_as_real(torch.complex(boxes[:, 0], boxes[:, 1]) * -(-1j * boxes[:, 6]).exp())
    headings = torch.view_as_real((1j * (bearings[:, None] - boxes[:, 6])).exp())
    sides = torch.stack([(end * boxes[:, 3:5] - sensor) / headings for end in (-0.5, 0.5)])
    levels = torch.stack([(boxes[:, 2] + end * boxes[:, 5]) / slopes for end in (0, 1)])
    enters = torch.maximum(sides.amin(0).amax(2), levels.amin(0)[:, None])
    leaves = torch.minimum(sides.amax(0).amin(2), levels.amax(0)[:, None])
    distances = enters.where((enters > 0) & (enters < leaves), math.inf).amin(2)
    distances = distances.minimum((GROUND / slopes).where(slopes < 0, math.inf))
    points = torch.stack([distances * bearings.cos(), distances * bearings.sin(), distances * slopes], dim=2)
    points = points[distances < 2 * REACH]
    return points + 0.02 * torch.randn_like(points)
