"""Greedy NMS of rotated boxes and quadrilaterals, in linear memory and about linear time.

The boxes of a class are sorted along a Hilbert curve, and are the leaves of a bounding volume hierarchy with
16 children a node. That suits long, thin boxes beside small ones. Each kept box descends the tree, and clips
only the undecided boxes whose bounds and areas allow an IoU over the threshold. Threads share out classes.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._boxes.clipping import WORK_SIZE, overlaps
from mmops.backends.cpu._boxes.polygons import FIELDS, Polygons, bounds_of, prepare
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, Box, pack_box, packed_box, packed_boxes
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, lane_bits, lowest_bit, maximum, minimum, prefetch

# The floats of 16 sibling nodes.
_BLOCK = BOX_FIELDS * LANES
_WORK_PER_BOX = 3000
_PREFETCH_DISTANCE = 4
_PAIRS_PER_BATCH = 40


def nms(
    dets: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_num: int,
    clockwise: bool = True,
) -> Tensor:
    boxes, (count, fields) = flat(dets), dets.shape
    order, along_curve = sorting.by_falling_score(flat(scores)), _hilbert_order(boxes, fields)
    by_score, class_starts = sorting.by_class(order, labels)
    if labels is not None:
        sorting.sort_by(along_curve, flat(labels))
    # From here on a box is known by its position along the curve.
    position = np.empty_like(order)
    position[along_curve] = np.arange(count)
    polygons = prepare(boxes.reshape(count, fields).take(along_curve, 0).ravel(), fields, clockwise)
    # An IoU is over the threshold if it still is once both are rounded to the boxes' dtype.
    rounded = boxes.dtype.type(min(iou_threshold, 1))
    threshold = float(rounded) + float(np.spacing(rounded)) / 2 * (dets.dtype == torch.float32)
    kept = np.zeros(count, np.bool_)
    threads = min(thread_count(_WORK_PER_BOX * count), len(class_starts) - 1)
    run_tasks(
        _suppress, threads, kept, polygons, fields, position[by_score], class_starts, threshold, max_num
    )
    order = order[kept[position[order]]]
    return to_tensor(order[:max_num] if max_num > 0 else order)


backend.kernel("nms_rotated", dtypes=memory.WIDE_DTYPES)(nms)
backend.kernel("nms_quadri", dtypes=memory.WIDE_DTYPES)(nms)


@functools.cache
def _hilbert_curve() -> Array:
    """Return, for each cell of a 256x256 grid, its number along the curve."""
    curve = np.zeros((1, 1), np.int64)
    for _ in range(8):
        cells = curve.size
        curve = np.block([[curve.T, curve[::-1, ::-1].T + 3 * cells], [curve + cells, curve + 2 * cells]])
    return curve


def _hilbert_order(boxes: Array, fields: int) -> Array:
    """Order boxes along the curve by the ranks of their first x and y, which no outlier can crowd."""
    count = len(boxes) // fields
    order = np.arange(count)
    if count > LANES * LANES:
        curve, cells = _hilbert_curve(), np.empty((2, count), np.int64)
        for axis in (0, 1):
            cells[axis][sorting.by_falling_score(boxes[axis::fields].copy())] = order * len(curve) // count
        sorting.sort_by(order, curve[cells[0], cells[1]])
    return order


class _Tree(NamedTuple):
    """Leaf `n` is a class's box `n`, and node `leaves + b` holds the bounds of the 16 nodes of block `b`."""

    nodes: Array  # A packed table. A leaf that is kept or suppressed gets an infinite x1, and meets nothing.
    leaves: int
    root: int  # The top block.


@step
def _x1_at(node: int) -> int:
    return (node >> 4) * _BLOCK + (node & 15)


@step
def _build_tree(nodes: Array, polygons: Polygons, first: int, count: int, leaves: int) -> _Tree:
    for at in range(len(nodes)):
        nodes[at] = math.inf if at % _BLOCK < 2 * LANES else -math.inf
    for leaf in range(count):
        (x1, y1, x2, y2), area = (
            bounds_of(polygons.bounds, first + leaf),
            polygons.shapes[FIELDS * (first + leaf)],
        )
        if area > 0:
            pack_box(nodes, leaf, Box(x1, y1, x2, y2, area))
    block = 0
    while LANES * (block + 1) < leaves + block:
        parent = _x1_at(leaves + block)
        for child in range(block * _BLOCK, block * _BLOCK + LANES):
            for low in range(0, 2 * LANES, LANES):  # x1 and then y1. x2 and y2 are two vectors on.
                high = low + 2 * LANES
                nodes[parent + low] = min(nodes[parent + low], nodes[child + low])
                nodes[parent + high] = max(nodes[parent + high], nodes[child + high])
        block += 1
    return _Tree(nodes, leaves, block)


@step
def _queue_candidates(
    pairs: Array, count: int, visits: Array, tree: _Tree, first: int, number: int, box: Box, threshold: float
) -> int:
    """Append the pairs of box `number` with the undecided boxes it may suppress. Return the new count."""
    threshold *= 1 - 1e-9  # These are bounds, rounded otherwise than the IoU.
    # Breadth first, so that a block's test need not wait for the result of the one before.
    visits[0], done, end = tree.root, 0, 1
    while done < end:
        node, done = visits[done] * LANES, done + 1
        others = packed_boxes(tree.nodes, node)
        width = minimum(others.x2, box.x2) - maximum(others.x1, box.x1)
        height = minimum(others.y2, box.y2) - maximum(others.y1, box.y1)
        shared = maximum(width, 0) * maximum(height, 0)
        if node >= tree.leaves:
            near = lane_bits(shared > threshold * box.area)
            while near:
                visits[end] = node + lowest_bit(near) - tree.leaves
                end, near = end + 1, near & (near - 1)
        else:
            shared = minimum(minimum(shared, others.area), box.area)
            near = lane_bits((shared > 0) & (shared > threshold * (others.area - shared + box.area)))
            while near:
                pairs[2 * count], pairs[2 * count + 1] = number, first + node + lowest_bit(near)
                count, near = count + 1, near & (near - 1)
    return count


@step
def _prefetch_box(nodes: Array, shapes: Array, number: int, first: int) -> None:
    """Scores visit the tree at random, so a large one would miss the cache for every box."""
    for line in range(0, _BLOCK, 8):
        prefetch(nodes, ((number - first) >> 4) * _BLOCK + line)
    prefetch(shapes, FIELDS * number)
    prefetch(shapes, FIELDS * number + FIELDS - 1)


@kernel
def _suppress(
    queue: Array,
    kept: Array,
    polygons: Polygons,
    fields: int,
    by_score: Array,
    class_starts: Array,
    threshold: float,
    max_num: int,
) -> None:
    shapes = polygons.shapes
    work = scratch(shapes, WORK_SIZE)
    task = take(queue)
    while task < len(class_starts) - 1:
        first, count = class_starts[task], class_starts[task + 1] - class_starts[task]
        blocks, capacity = -(-count // LANES), count + _PAIRS_PER_BATCH + LANES
        nodes = scratch(shapes, (blocks + blocks // (LANES - 1) + 2) * _BLOCK)
        pairs, ious, visits = indices(2 * capacity), scratch(shapes, capacity), indices(len(nodes) // _BLOCK)
        tree, wanted, queued = _build_tree(nodes, polygons, first, count, blocks * LANES), max_num, 0
        for at in range(first, first + count):
            _prefetch_box(nodes, shapes, by_score[min(at + _PREFETCH_DISTANCE, first + count - 1)], first)
            number = by_score[at]
            # Pairs wait to fill vectors, until the box in turn is in one of them.
            is_due = queued >= _PAIRS_PER_BATCH
            for pair in range(0 if is_due else queued):
                is_due |= pairs[2 * pair + 1] == number
            if is_due:
                overlaps(ious, work, shapes, shapes, pairs, queued, fields, False)
                for pair in range(queued):
                    if ious[pair] > threshold:
                        nodes[_x1_at(pairs[2 * pair + 1] - first)] = math.inf
                queued = 0
            box = packed_box(nodes, number - first)
            if box.area > 0:
                if box.x1 == math.inf:
                    continue
                nodes[_x1_at(number - first)] = math.inf
                queued = _queue_candidates(pairs, queued, visits, tree, first, number, box, threshold)
            kept[number], wanted = True, wanted - 1
            if wanted == 0:
                break
        task = take(queue)
