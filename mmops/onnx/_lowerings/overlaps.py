"""Overlaps of upright boxes, rotated boxes and quadrilaterals. Boxes lie along the last axis, and broadcast.

One polygon of a pair is mapped to the unit square, or as two triangles to the unit triangle, and the other's
outline is clamped to that.
"""

from __future__ import annotations

import torch

from mmops.onnx._graph import stack
from mmops.onnx._lowering import lowering
from mmops.onnx._value import Value


@lowering("bbox_overlaps")
def bbox_overlaps(bboxes1: Value, bboxes2: Value, mode: str, aligned: bool, offset: int) -> Value:
    return upright_overlap(*_paired(bboxes1, bboxes2, aligned), mode, offset)


@lowering("box_iou_rotated")
def box_iou_rotated(bboxes1: Value, bboxes2: Value, mode: str, aligned: bool, clockwise: bool) -> Value:
    return rotated_overlap(*_paired(bboxes1, bboxes2, aligned), mode, clockwise)


@lowering("box_iou_quadri")
def box_iou_quadri(bboxes1: Value, bboxes2: Value, mode: str, aligned: bool) -> Value:
    return quadrilateral_overlap(*_paired(untangled(bboxes1), untangled(bboxes2), aligned), mode)


@lowering("diff_iou_rotated_2d")
def diff_iou_rotated_2d(box1: Value, box2: Value) -> Value:
    return rotated_overlap(box1, box2, "iou", True)


def _paired(first: Value, second: Value, aligned: bool) -> tuple[Value, Value]:
    return (first, second) if aligned else (first[:, None], second[None])


def upright_overlap(first: Value, second: Value, mode: str, offset: int) -> Value:
    a, b = first.unbind(4), second.unbind(4)
    width, height = ((a[n + 2].minimum(b[n + 2]) - a[n].maximum(b[n]) + offset).maximum(0) for n in (0, 1))
    own, other = ((x2 - x1 + offset) * (y2 - y1 + offset) for x1, y1, x2, y2 in (a, b))
    shared = width * height
    return (shared / (own if mode == "iof" else own + other - shared)).where(shared > 0, 0)


def rotated_overlap(first: Value, second: Value, mode: str, clockwise: bool) -> Value:
    (cx, cy, w, h, angle), (x, y, other_w, other_h, other_angle) = first.unbind(5), second.unbind(5)
    (cos, sin), (other_cos, other_sin) = (
        (each.cos(), (each if clockwise else -each).sin()) for each in (angle, other_angle)
    )
    x, y = x - cx, y - cy
    # Spelt out, since a difference of large angles would be rounded. Equal angles give exactly no turn.
    turn_cos, turn_sin = cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos
    u, v = stack([-other_w, other_w, other_w, -other_w]), stack([-other_h, -other_h, other_h, other_h])
    across = _divided(x * cos + y * sin + (u * turn_cos - v * turn_sin) / 2, w) + 0.5
    down = _divided(y * cos - x * sin + (u * turn_sin + v * turn_cos) / 2, h) + 0.5
    return _overlap(_clipped_area(across, down, slope=0), w * h, other_w * other_h, mode)


def untangled(boxes: Value) -> Value:
    """Order the corners of `(N, 8)` so that no sides cross, and the diagonal from the first lies inside."""

    def ordered(*corners: int) -> Value:
        return boxes[:, [2 * corner + axis for corner in corners for axis in (0, 1)]]

    triples = (0, 1, 2), (0, 2, 3), (0, 1, 3), (1, 2, 3)
    a, b, c, d = (_turn(boxes, *three).apply("Sign")[:, None] for three in triples)
    result = ordered(0, 2, 1, 3).where(a * c < 0, ordered(0, 1, 3, 2))
    return boxes.where(a * b >= 0, ordered(1, 2, 3, 0).where(c * d >= 0, result))


def quadrilateral_overlap(first: Value, second: Value, mode: str) -> Value:
    """Take boxes that are `untangled`."""
    own, other = first.unbind(8), second.unbind(8)
    x, y = stack(other[::2]) - own[0], stack(other[1::2]) - own[1]
    spokes = [(own[2 * corner] - own[0], own[2 * corner + 1] - own[1]) for corner in (1, 2, 3)]
    parts = []
    for (ux, uy), (vx, vy) in (spokes[:2], spokes[1:]):
        scale = ux * vy - uy * vx
        inside = _clipped_area(_divided(x * vy - y * vx, scale), _divided(ux * y - uy * x, scale), slope=1)
        parts.append(inside * scale.abs())
    area, other_area = ((_turn(it, 0, 1, 2) + _turn(it, 0, 2, 3)).abs() / 2 for it in (first, second))
    return _overlap(_divided(parts[0] + parts[1], area), area, other_area, mode)


def _turn(boxes: Value, a: int, b: int, c: int) -> Value:
    (ax, ay), (bx, by), (cx, cy) = ((boxes[..., 2 * at], boxes[..., 2 * at + 1]) for at in (a, b, c))
    return (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)


def _divided(dividend: Value, divisor: Value) -> Value:
    """Divide by 1 in the place of 0, where the quotient is not used."""
    return dividend / divisor.where(~divisor.eq(0), 1)


def _overlap(share: Value, area: Value, other_area: Value, mode: str) -> Value:
    ratio = share if mode == "iof" else share / (1 + _divided(other_area, area) - share)
    return ratio.clamp(0, 1).where((share > 0) & (area > 0) & (other_area > 0), 0)


def _clipped_area(x: Value, y: Value, slope: int) -> Value:
    """Return the area of corners `(4, ...)` within `0 <= x <= 1, 0 <= y <= 1 - slope * x`."""
    next_x, next_y = x[[1, 2, 3, 0]], y[[1, 2, 3, 0]]
    left = x.clamp(0, 1)
    width = next_x.clamp(0, 1) - left
    steepness = _divided(next_y - y, next_x - x).where(~width.eq(0), 0)
    nearer = x.abs() <= next_x.abs()
    start = y.where(nearer, next_y) + (left - x.where(nearer, next_x)) * steepness
    rise, top = width * steepness, 1 - slope * left

    # Clamped y is linear between the points where a side meets the bottom and the top.
    meets = _divided(-start, rise).clamp(0, 1), _divided(top - start, rise + slope * width).clamp(0, 1)
    low, high = meets[0].minimum(meets[1]), meets[0].maximum(meets[1])
    pieces = (low, low / 2), (high - low, (low + high) / 2), (1 - high, (1 + high) / 2)
    a, b, c = (length * (start + at * rise).clamp(0, top - slope * width * at) for length, at in pieces)
    area = ((a + b + c) * width).sum(0).abs()
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    return area.where(area > 8 * torch.finfo(area.dtype).eps * width.abs().sum(0), 0)
