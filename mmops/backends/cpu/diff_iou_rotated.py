"""The IoU of aligned rotated boxes, and its gradient: what the second box's sides sweep within the first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import polygons
from mmops.backends.cpu._boxes.polygons import EPSILON, FIELDS, SCRATCH, in_unit_square, overlaps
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
        first, second = (polygons.prepare(flat(box)[rows], 5, True)[0] for box in (box1, box2))
        run_tasks(_gradients, threads, flat(grad1)[rows], flat(grad2)[rows], upstream[start:], first, second)
    return grad1, grad2


@step
def _span_inside(start: float, side: float) -> tuple[float, float, float]:
    """Along one axis, return where a side enters and leaves 0..1, and its weight: a half on the border."""
    if abs(side) <= _NOISE:
        depth = min(start, 1 - start)
        return 0.0, 1.0, 0.5 * (depth > _NOISE) + 0.5 * (depth >= -_NOISE)
    at_0, at_1 = -start / side, (1 - start) / side
    return max(min(at_0, at_1), 0.0), min(max(at_0, at_1), 1.0), 1.0


@step
def _slopes(first: Any, second: Any, iou: float, ratio: float) -> tuple[Any, Any]:
    """Return the IoU's derivatives by both boxes. `ratio` is the second's area over the first's."""
    (_, _, w, h, cos, sin), (xs, ys) = first, in_unit_square(first, second)
    # Sums over the parts of sides inside: of their normals n, and of those times their middles' x and y.
    nx = ny = nx_x = nx_y = ny_x = ny_y = along_w = along_h = 0.0
    for corner in range(4):
        dx, dy = xs[(corner + 1) & 3] - xs[corner], ys[(corner + 1) & 3] - ys[corner]
        across, down = _span_inside(xs[corner], dx), _span_inside(ys[corner], dy)
        enters, leaves = max(across[0], down[0]), min(across[1], down[1])
        if leaves > enters:
            length, middle = (leaves - enters) * across[2] * down[2], (enters + leaves) / 2
            x, y = xs[corner] + middle * dx - 0.5, ys[corner] + middle * dy - 0.5
            nx, nx_x, nx_y = nx + length * dy, nx_x + length * dy * x, nx_y + length * dy * y
            ny, ny_x, ny_y = ny - length * dx, ny_x - length * dx * x, ny_y - length * dx * y
            along_w, along_h = along_w + length * (~corner & 1), along_h + length * (corner & 1)
    if iou == 0 and along_w + along_h == 0:
        return (0.0, 0.0, 0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0, 0.0)
    by_ratio = iou * (1 + iou) * ratio / (1 + ratio)
    by_share = (1 + iou) * (1 + iou) / (1 + ratio)
    by_x, by_y = by_share * (nx / w * cos - ny / h * sin), by_share * (nx / w * sin + ny / h * cos)
    by_turn = by_share * (nx_y * h / w - ny_x * w / h)
    lever = by_x * (second[1] - first[1]) - by_y * (second[0] - first[0])
    by_w, by_h = by_share * ratio * along_h / 2 - by_ratio, by_share * ratio * along_w / 2 - by_ratio
    return (
        (-by_x, -by_y, (by_ratio - by_share * nx_x) / w, (by_ratio - by_share * ny_y) / h, by_turn),
        (by_x, by_y, by_w / second[2], by_h / second[3], lever - by_turn),
    )


@step
def _shape(shapes: Array, at: int) -> tuple[float, ...]:
    return shapes[at + 1], shapes[at + 2], shapes[at + 3], shapes[at + 4], shapes[at + 5], shapes[at + 6]


@kernel
def _gradients(
    queue: Array, grad1: Array, grad2: Array, upstream: Array, first: Array, second: Array
) -> None:
    work, ious, pairs = scratch(first, SCRATCH), scratch(first, _PAIRS_PER_TASK), indices(2 * _PAIRS_PER_TASK)
    start = take(queue) * _PAIRS_PER_TASK
    while 5 * start < len(grad1):
        count = min(len(grad1) // 5 - start, _PAIRS_PER_TASK)
        for at in range(2 * count):
            pairs[at] = start + (at >> 1)
        overlaps(ious, work, first, second, pairs, count, 5, False)
        for row in range(start, start + count):
            at, iou = FIELDS * row, ious[row - start]
            one = other = iou, iou, iou, iou, iou  # 0 for a box of no area, or NaN.
            if first[at] > 0 and second[at] > 0:
                one, other = _slopes(_shape(first, at), _shape(second, at), iou, second[at] / first[at])
            for column in range(5):
                grad1[5 * row + column] = one[column] * upstream[row]
                grad2[5 * row + column] = other[column] * upstream[row]
        start = take(queue) * _PAIRS_PER_TASK
