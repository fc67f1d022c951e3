"""A k-d tree as wide as a vector: 16 points to a leaf, and the boxes of 16 children to a node.

It lies in blocks of four vectors. A leaf is one block: x, y, z and its points' keys. A node is two: the low
corners of its children's boxes and their lowest keys, then the high corners and the first child's block.
Spare lanes have an infinite key. A cloud's leaves come first, then its nodes, a level at a time.

Rounding is monotonic, so the distance to a box never exceeds that to a point inside. Pruning is therefore
exact, and how the points were divided decides only the speed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._points.clouds import Clouds, Point, is_finite, largest_of, point_at, squared_length
from mmops.backends.cpu._points.ranking import index_of, key_of
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Vector, lane_max, lane_min, load, maximum, minimum, splat, store

BLOCK = 4 * LANES
KEYS = 3 * LANES
# Enough for 2^31 points.
MAX_DEPTH = 8

_WHOLE = 1 << 32
_BINS, _POINTS_PER_BIN = 1024, 2
# From this many points on, a part's extent is measured so as to leave out a few far ones.
_TRIMMED_FROM = 1024
_WORK_PER_POINT = 200


class Trees(NamedTuple):
    """The trees of several clouds. Each has a count of points, and the blocks of its first node and root."""

    blocks: Array
    sizes: Array
    first_nodes: Array
    roots: Array


class _Stage(NamedTuple):
    """Work on a tree: dividing parts of `coarsest` points into ones of `finest`, and the steps around it."""

    fills_leaves: bool
    coarsest: int
    finest: int
    adds_nodes: bool


def build_trees(clouds: Clouds, divide: bool = True) -> Trees:
    """Leave out points that are not finite. Undivided, they stay in order: a search is then brute force."""
    count, total = len(clouds.bounds) - 1, len(clouds.xyz) // 3
    floats = np.empty(first_leaf.python(total, count) * BLOCK + LANES, clouds.xyz.dtype)
    aligned = floats[-floats.ctypes.data % 64 // floats.itemsize :]
    trees = Trees(aligned, *np.empty((3, count), np.int64))
    threads, largest = thread_count(_WORK_PER_POINT * total), largest_of(clouds)
    if count >= threads or not divide:
        stages = [_Stage(True, _WHOLE, LANES if divide else _WHOLE, True)]
    else:  # Threads share a cloud once it is in enough parts.
        part = _span_of.python(largest)
        while part > LANES and count * largest < threads * part:
            part = _next_span.python(part)
        stages = [_Stage(True, _WHOLE, part, False), _Stage(False, part, LANES, False)]
        stages.append(_Stage(False, _WHOLE, _WHOLE, True))
    for stage in stages:
        parts = -(-max(largest, 1) // stage.coarsest)
        spare = min(largest, stage.coarsest) if stage.finest < largest else 0
        run_tasks(_build, min(threads, count * parts), trees, clouds, stage, parts, spare)
    return trees


@step
def first_leaf(first_point: int, cloud: int) -> int:
    """Return the block at which a cloud's tree starts. This leaves room for the trees before it."""
    return 5 * first_point // BLOCK + 5 * cloud


@step
def first_child(blocks: Array, node: int) -> int:
    return index_of(blocks[(node + 1) * BLOCK + KEYS])


@step
def distances_to_points(blocks: Array, leaf: int, point: Point) -> Vector:
    """Return squared distances, and NaN in spare lanes."""
    at = leaf * BLOCK
    x, y, z = load(blocks, at), load(blocks, at + LANES), load(blocks, at + 2 * LANES)
    return squared_length(x - point[0], y - point[1], z - point[2])


@step
def distances_to_children(blocks: Array, node: int, point: Point) -> Vector:
    """Return squared distances to the boxes, and inf in spare lanes."""
    at = node * BLOCK
    return squared_length(
        _gaps(blocks, at, point[0]),
        _gaps(blocks, at + LANES, point[1]),
        _gaps(blocks, at + 2 * LANES, point[2]),
    )


@step
def _gaps(blocks: Array, at: int, position: float) -> Vector:
    return maximum(load(blocks, at), minimum(load(blocks, at + BLOCK), position)) - position


@kernel
def _build(queue: Array, trees: Trees, clouds: Clouds, stage: _Stage, parts: int, spare_points: int) -> None:
    blocks, bounds, bins = trees.blocks, clouds.bounds, indices(_BINS)
    spare, places = scratch(blocks, 4 * spare_points + BLOCK), scratch(blocks, spare_points + LANES)
    task = take(queue)
    while task < parts * len(trees.roots):
        cloud, origin = task // parts, task % parts * stage.coarsest
        first = first_leaf(bounds[cloud], cloud)
        if stage.fills_leaves:
            trees.sizes[cloud] = _fill_leaves(blocks, first * BLOCK, clouds, bounds[cloud], bounds[cloud + 1])
        count = min(trees.sizes[cloud] - origin, stage.coarsest)
        span = _span_of(count)
        while span > stage.finest:
            for start in range(0, count - _next_span(span), span):
                at = first * BLOCK + 4 * (origin + start)
                _sort_part(blocks, at, min(count - start, span), spare, places, bins)
            span = _next_span(span)
        if stage.adds_nodes:
            leaves = max((count + LANES - 1) // LANES, 1)
            trees.first_nodes[cloud], trees.roots[cloud] = first + leaves, _add_nodes(blocks, first, leaves)
        task = take(queue)


@step
def _span_of(count: int) -> int:
    """Parts hold a leaf times a power of four, so that each node's points end up together."""
    span = LANES
    while span < count:
        span *= 4
    return span


@step
def _next_span(span: int) -> int:
    """Return the parts that a sorted one is cut into. Thin slices will do where enough cuts follow."""
    return span // 16 if span >= 4096 * LANES else span // 4


@step
def _slot(origin: int, number: int) -> np.uintp:
    """Return where the x of a point lies, in leaves that start at `origin`. Unsigned indexes quicker."""
    return np.uintp(origin + 4 * (number & -LANES) + (number & LANES - 1))


@step
def _put(leaves: Array, at: np.uintp, point: Point, key: float) -> None:
    leaves[at], leaves[at + np.uintp(LANES)], leaves[at + np.uintp(2 * LANES)] = point
    leaves[at + np.uintp(KEYS)] = key


@step
def _fill_leaves(blocks: Array, origin: int, clouds: Clouds, start: int, end: int) -> int:
    """Return how many points are finite."""
    count = 0
    for at in range(start, end):
        point = point_at(clouds, at)
        _put(blocks, _slot(origin, count), point, key_of(blocks, at - start))
        count += is_finite(point)
    for number in range(count, max((count + LANES - 1) & -LANES, LANES)):
        _put(blocks, _slot(origin, number), (math.nan, math.nan, math.nan), math.inf)
    return count


@step
def _sort_part(blocks: Array, origin: int, count: int, spare: Array, places: Array, bins: Array) -> None:
    """Order points along their longest axis by one counting sort, so that its slices lie apart."""
    size, axis, low, extent = 4 * ((count + LANES - 1) & -LANES), 0, blocks[origin], 0.0
    for candidate in range(0, KEYS, LANES):
        lows, highs = splat(blocks, math.inf), splat(blocks, -math.inf)
        for at in range(candidate, size, BLOCK):
            values = load(blocks, origin + at)
            lows, highs = minimum(values, lows), maximum(values, highs)
        if count >= _TRIMMED_FROM:  # The range that every lane covers, which no lone outlier stretches.
            lowest, highest = lane_max(lows), lane_min(highs)
        else:
            lowest, highest = lane_min(lows), lane_max(highs)
        if highest - lowest > extent:
            axis, low, extent = candidate, lowest, highest - lowest
    if extent == 0:
        return
    used = min(count // _POINTS_PER_BIN, _BINS)
    for at in range(0, size, BLOCK):
        for field in range(0, BLOCK, LANES):
            store(spare, at + field, load(blocks, origin + at + field))
        scaled = (load(blocks, origin + at + axis) - low) * (used / extent)
        store(places, at // 4, minimum(maximum(scaled, 0), used - 1))
    for bin in range(used):
        bins[np.uintp(bin)] = 0
    for number in range(count):
        bins[np.uintp(int(places[np.uintp(number)]))] += 1
    start = 0
    for bin in range(used):
        bins[np.uintp(bin)], start = start, start + bins[np.uintp(bin)]
    for number in range(count):
        at, to = _slot(0, number), np.uintp(int(places[np.uintp(number)]))
        place, point = bins[to], (spare[at], spare[at + np.uintp(LANES)], spare[at + np.uintp(2 * LANES)])
        bins[to] = place + 1
        _put(blocks, _slot(origin, place), point, spare[at + np.uintp(KEYS)])


@step
def _add_nodes(blocks: Array, first: int, count: int) -> int:
    """Put levels of nodes after `count` leaves, and return the root."""
    size = 1
    while True:
        node = level = first + count * size
        for group in range(0, count, LANES):
            at = node * BLOCK
            for field in range(0, BLOCK, LANES):
                store(blocks, at + field, splat(blocks, math.inf))
                store(blocks, at + BLOCK + field, splat(blocks, -math.inf))
            for lane in range(min(count - group, LANES)):
                lows = (first + (group + lane) * size) * BLOCK
                highs = lows + (size - 1) * BLOCK
                for field in range(0, BLOCK, LANES):
                    blocks[at + field + lane] = lane_min(minimum(load(blocks, lows + field), math.inf))
                    blocks[at + BLOCK + field + lane] = lane_max(
                        maximum(load(blocks, highs + field), -math.inf)
                    )
            blocks[at + BLOCK + KEYS] = key_of(blocks, first + group * size)
            node += 2
        if count <= LANES:
            return level
        first, count, size = level, (count + LANES - 1) // LANES, 2
