"""The IoU of aligned rotated boxes, and its gradient.

When the second box moves, the intersection changes by what its sides sweep within the first.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.clipping import WORK_SIZE, in_unit_square, overlaps
from mmops.backends.cpu._boxes.polygons import EPSILON, FIELDS, Rectangle, prepare, rectangle_of
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu.box_iou_rotated import BLOCK, box_iou

_PAIRS_PER_TASK = 256
_WORK_PER_PAIR = 1500
_NOISE = 64 * EPSILON


@backend.kernel("diff_iou_rotated_2d", dtypes=memory.WIDE_DTYPES)
def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    return box_iou(box1.view(-1, 5), box2.view(-1, 5), "iou", aligned=True).view(box1.shape[:2])


@diff_iou_rotated_2d.backward(deterministic=True)
def diff_iou_rotated_2d_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> tuple[Tensor, Tensor]:
    grad1, grad2, upstream = torch.empty_like(box1), torch.empty_like(box2), flat(grad_output)
    threads = thread_count(_WORK_PER_PAIR * len(upstream))
    for start in range(0, len(upstream), BLOCK):
        rows = slice(5 * start, 5 * (start + BLOCK))
        first, second = (prepare(flat(box)[rows], 5, True).shapes for box in (box1, box2))
        run_tasks(_gradients, threads, flat(grad1)[rows], flat(grad2)[rows], upstream[start:], first, second)
    return grad1, grad2


class _Inside(NamedTuple):
    """The part of a side that lies within 0..1 along one axis, in fractions of that side."""

    enters: float
    leaves: float
    weight: float  # A half for a side that runs along the border.


@step
def _part_inside(start: float, extent: float) -> _Inside:
    if abs(extent) <= _NOISE:
        depth = min(start, 1 - start)
        return _Inside(0.0, 1.0, 0.5 * (depth > _NOISE) + 0.5 * (depth >= -_NOISE))
    at_0, at_1 = -start / extent, (1 - start) / extent
    return _Inside(max(min(at_0, at_1), 0.0), min(max(at_0, at_1), 1.0), 1.0)


@step
def _derivatives(
    first: Rectangle, second: Rectangle, iou: float, ratio: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Differentiate the IoU by cx, cy, w, h and angle of both. `ratio` is the second area over the first."""
    (cx, cy, w, h, cos, sin), (xs, ys) = first, in_unit_square(first, second)
    # Sums over the parts of sides inside: of their normals n, and of those times their middles' x and y.
    nx = ny = nx_x = nx_y = ny_x = ny_y = along_w = along_h = 0.0
    for corner in range(4):
        dx, dy = xs[(corner + 1) & 3] - xs[corner], ys[(corner + 1) & 3] - ys[corner]
        in_x, in_y = _part_inside(xs[corner], dx), _part_inside(ys[corner], dy)
        enters, leaves = max(in_x.enters, in_y.enters), min(in_x.leaves, in_y.leaves)
        if leaves > enters:
            length, middle = (leaves - enters) * in_x.weight * in_y.weight, (enters + leaves) / 2
            x, y = xs[corner] + middle * dx - 0.5, ys[corner] + middle * dy - 0.5
            nx, nx_x, nx_y = nx + length * dy, nx_x + length * dy * x, nx_y + length * dy * y
            ny, ny_x, ny_y = ny - length * dx, ny_x - length * dx * x, ny_y - length * dx * y
            along_w, along_h = along_w + length * (~corner & 1), along_h + length * (corner & 1)
    if iou == 0 and along_w + along_h == 0:
        return (0.0, 0.0, 0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0, 0.0)
    # The IoU depends on `ratio`, and on the fraction of the first box that is covered.
    by_ratio = iou * (1 + iou) * ratio / (1 + ratio)
    by_covered = (1 + iou) * (1 + iou) / (1 + ratio)
    by_x, by_y = by_covered * (nx / w * cos - ny / h * sin), by_covered * (nx / w * sin + ny / h * cos)
    by_angle = by_covered * (nx_y * h / w - ny_x * w / h)
    moment = by_x * (second.cy - cy) - by_y * (second.cx - cx)
    by_w, by_h = by_covered * ratio * along_h / 2 - by_ratio, by_covered * ratio * along_w / 2 - by_ratio
    return (
        (-by_x, -by_y, (by_ratio - by_covered * nx_x) / w, (by_ratio - by_covered * ny_y) / h, by_angle),
        (by_x, by_y, by_w / second.w, by_h / second.h, moment - by_angle),
    )


@kernel
def _gradients(
    queue: Array, grad1: Array, grad2: Array, upstream: Array, first: Array, second: Array
) -> None:
    work, ious = scratch(first, WORK_SIZE), scratch(first, _PAIRS_PER_TASK)
    pairs, start = indices(2 * _PAIRS_PER_TASK), take(queue) * _PAIRS_PER_TASK
    while 5 * start < len(grad1):
        count = min(len(grad1) // 5 - start, _PAIRS_PER_TASK)
        for at in range(2 * count):
            pairs[at] = start + (at >> 1)
        overlaps(ious, work, first, second, pairs, count, 5, False)
        for row in range(start, start + count):
            area1, area2, iou = first[FIELDS * row], second[FIELDS * row], ious[row - start]
            by_first = by_second = iou, iou, iou, iou, iou  # 0 for a box of no area, or NaN.
            if area1 > 0 and area2 > 0:
                box1, box2 = rectangle_of(first, row), rectangle_of(second, row)
                by_first, by_second = _derivatives(box1, box2, iou, area2 / area1)
            for column in range(5):
                grad1[5 * row + column] = by_first[column] * upstream[row]
                grad2[5 * row + column] = by_second[column] * upstream[row]
        start = take(queue) * _PAIRS_PER_TASK
