"""Greedy NMS of rotated boxes and quadrilaterals, in linear memory and about linear time.

The boxes of a class lie along a Hilbert curve, as the leaves of a tree of bounds with 16 children a node.
Unlike a grid, that suits long, thin boxes beside small ones. Each kept box descends the tree, and clips
only the waiting boxes whose bounds and areas allow an IoU over the threshold. Threads share out classes.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import polygons, sorting
from mmops.backends.cpu._boxes.polygons import FIELDS, SCRATCH, bounds_of, overlaps
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd.lanes import lane_bits, lowest_bit, prefetch
from mmops.backends.cpu._simd.vectors import LANES, load, maximum, minimum

# A block of the tree is 16 nodes, as a vector each of x1, y1, x2, y2 and area.
_BLOCK = 5 * LANES
_WORK_PER_BOX = 3000
_AHEAD = 4
_QUEUED = 40


def nms(
    dets: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_num: int,
    clockwise: bool = True,
) -> Tensor:
    boxes, (count, fields) = flat(dets), dets.shape
    order, by_place = sorting.by_falling_score(flat(scores)), _by_place(boxes, fields)
    by_score, bounds = sorting.by_class(order, labels)
    if labels is not None:
        sorting.sort_by(by_place, flat(labels))
    place = np.empty_like(order)
    place[by_place] = np.arange(count)
    prepared = polygons.prepare(boxes.reshape(count, fields).take(by_place, 0).ravel(), fields, clockwise)
    # An IoU is over the threshold if it still is once both are rounded to the boxes' dtype.
    rounded = boxes.dtype.type(min(iou_threshold, 1))
    threshold = float(rounded) + float(np.spacing(rounded)) / 2 * (dets.dtype == torch.float32)
    kept = np.zeros(count, np.bool_)
    threads = min(thread_count(_WORK_PER_BOX * count), len(bounds) - 1)
    run_tasks(_suppress, threads, kept, prepared, fields, place[by_score], bounds, threshold, max_num)
    order = order[kept[place[order]]]
    return torch.from_numpy(order[:max_num] if max_num > 0 else order)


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


def _by_place(boxes: Array, fields: int) -> Array:
    """Order boxes along the curve by the ranks of their first x and y, which no outlier can crowd."""
    count = len(boxes) // fields
    order = np.arange(count)
    if count > LANES * LANES:
        curve, cells = _hilbert_curve(), np.empty((2, count), np.int64)
        for axis in (0, 1):
            cells[axis][sorting.by_falling_score(boxes[axis::fields].copy())] = order * len(curve) // count
        sorting.sort_by(order, curve[cells[0], cells[1]])
    return order


@step
def _slot(node: int) -> int:
    return (node >> 4) * _BLOCK + (node & 15)


@step
def _build(tree: Array, prepared: Any, first: int, count: int, leaves: int) -> int:
    """Fill in the tree and return its top block. Node `leaves + b` holds the bounds of block `b`."""
    shapes, bounds = prepared
    for at in range(len(tree)):
        tree[at] = math.inf if at % _BLOCK < 2 * LANES else -math.inf
    for node in range(count):
        box = (*bounds_of(bounds, first + node), shapes[FIELDS * (first + node)])
        for field in range(5 if box[4] > 0 else 0):
            tree[_slot(node) + field * LANES] = box[field]
    block = 0
    while LANES * (block + 1) < leaves + block:
        parent = _slot(leaves + block)
        for child in range(block * _BLOCK, block * _BLOCK + LANES):
            for low in range(0, 2 * LANES, LANES):
                high = low + 2 * LANES
                tree[parent + low] = min(tree[parent + low], tree[child + low])
                tree[parent + high] = max(tree[parent + high], tree[child + high])
        block += 1
    return block


@step
def _find_rivals(
    pairs: Array, visits: Array, tree: Array, top: int, leaves: int, first: int, own: Any, threshold: float
) -> int:
    """Pair a box with the waiting boxes that it may suppress, and return how many those are."""
    number, box, area = own
    threshold *= 1 - 1e-9  # These are bounds, rounded otherwise than the IoU.
    # Breadth first, so that a block's test need not wait for the result of the one before.
    visits[0], done, end, count = top, 0, 1, 0
    while done < end:
        at, node, done = visits[done] * _BLOCK, visits[done] * LANES, done + 1
        width = minimum(load(tree, at + 2 * LANES), box[2]) - maximum(load(tree, at), box[0])
        height = minimum(load(tree, at + 3 * LANES), box[3]) - maximum(load(tree, at + LANES), box[1])
        shared = maximum(width, 0) * maximum(height, 0)
        if node >= leaves:
            near = lane_bits(shared > threshold * area)
            while near:
                visits[end] = node + lowest_bit(near) - leaves
                end, near = end + 1, near & (near - 1)
        else:
            areas = load(tree, at + 4 * LANES)
            shared = minimum(minimum(shared, areas), area)
            near = lane_bits((shared > 0) & (shared > threshold * (areas - shared + area)))
            while near:
                pairs[2 * count], pairs[2 * count + 1] = number, first + node + lowest_bit(near)
                count, near = count + 1, near & (near - 1)
    return count


@step
def _fetch(tree: Array, shapes: Array, box: int, first: int) -> None:
    """Scores visit the tree at random, so a large one would miss the cache for every box."""
    for line in range(0, _BLOCK, 8):
        prefetch(tree, ((box - first) >> 4) * _BLOCK + line)
    prefetch(shapes, FIELDS * box)
    prefetch(shapes, FIELDS * box + FIELDS - 1)


@kernel
def _suppress(
    queue: Array,
    kept: Array,
    prepared: Any,
    fields: int,
    by_score: Array,
    bounds: Array,
    threshold: float,
    max_num: int,
) -> None:
    shapes = prepared[0]
    work = scratch(shapes, SCRATCH)
    group = take(queue)
    while group < len(bounds) - 1:
        first, count = bounds[group], bounds[group + 1] - bounds[group]
        blocks = -(-count // LANES)
        tree = scratch(shapes, (blocks + blocks // (LANES - 1) + 2) * _BLOCK)
        room, leaves = count + _QUEUED + LANES, blocks * LANES
        pairs, values, visits = indices(2 * room), scratch(shapes, room), indices(len(tree) // _BLOCK)
        top, wanted, queued = _build(tree, prepared, first, count, leaves), max_num, 0
        for at in range(first, first + count):
            _fetch(tree, shapes, by_score[min(at + _AHEAD, first + count - 1)], first)
            box = by_score[at]
            # Pairs wait to fill vectors, until the box in turn is in one of them.
            due = queued >= _QUEUED
            for pair in range(0 if due else queued):
                due |= pairs[2 * pair + 1] == box
            if due:
                overlaps(values, work, shapes, shapes, pairs, queued, fields, False)
                for pair in range(queued):
                    if values[pair] > threshold:
                        tree[_slot(pairs[2 * pair + 1] - first)] = math.inf
                queued = 0
            leaf = _slot(box - first)
            x1, area = tree[leaf], tree[leaf + 4 * LANES]
            if area > 0:
                # A leaf that is kept or suppressed has an infinite x1, and so meets nothing.
                if x1 == math.inf:
                    continue
                tree[leaf] = math.inf
                own = box, (x1, tree[leaf + LANES], tree[leaf + 2 * LANES], tree[leaf + 3 * LANES]), area
                queued += _find_rivals(pairs[2 * queued :], visits, tree, top, leaves, first, own, threshold)
            kept[box], wanted = True, wanted - 1
            if wanted == 0:
                break
        group = take(queue)
