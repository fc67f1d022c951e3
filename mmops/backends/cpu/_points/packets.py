"""Up to three nearest neighbours for a packet of 16 centres at once, a centre to a lane.

The packets are the leaves of the centres' own tree. They lie close together, and so need the same few points.
"""

from __future__ import annotations

import math

import numpy as np

from mmops.backends.cpu._points.clouds import Clouds, squared_length
from mmops.backends.cpu._points.ranking import index_of, precede
from mmops.backends.cpu._points.tree import (
    BLOCK,
    KEYS,
    MAX_DEPTH,
    Trees,
    build_trees,
    first_child,
    first_leaf,
)
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Vector,
    any_lane,
    first_lane,
    lane_bits,
    lane_max,
    lane_min,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
    where,
)

Centres = tuple[Vector, Vector, Vector]
Box = tuple[float, float, float, float, float, float]

_PACKETS_PER_TASK = 16
_WORK_PER_CENTRE = 600
# Where the keys start in the array of the best, after a vector of squared distances for each neighbour.
_BEST_KEYS = 3 * LANES


def suit_packets(k: int, centres: int, points: int) -> bool:
    """Centres much sparser than the points would share none of them."""
    return k <= 3 and centres >= LANES // 2 and points <= 2 * centres


def search_packets(found: Array, distances: Array, clouds: Clouds, centres: Clouds, k: int) -> None:
    """Fill a row of k for each centre of a batch. `distances` may be empty."""
    trees, packets = build_trees(clouds), build_trees(centres)
    if packets.sizes.sum() * k < len(found):
        found[:], distances[:] = 0, math.nan
    threads = thread_count(_WORK_PER_CENTRE * len(found) // k)
    run_tasks(_search, threads, found, distances, trees, packets, int(centres.bounds[1]), k)


@kernel
def _search(
    queue: Array, found: Array, distances: Array, trees: Trees, packets: Trees, rows: int, k: int
) -> None:
    best, per_cloud = scratch(trees.blocks, 2 * _BEST_KEYS), (rows + LANES - 1) // LANES
    path, waiting = indices(MAX_DEPTH), scratch(trees.blocks, MAX_DEPTH * LANES)
    start, total = take(queue) * _PACKETS_PER_TASK, per_cloud * len(trees.roots)
    while start < total:
        for number in range(start, min(start + _PACKETS_PER_TASK, total)):
            cloud, packet = number // per_cloud, number % per_cloud
            count = min(packets.sizes[cloud] - packet * LANES, LANES)
            if count <= 0:
                continue
            at = (first_leaf(cloud * rows, cloud) + packet) * BLOCK
            centres = (
                load(packets.blocks, at),
                load(packets.blocks, at + LANES),
                load(packets.blocks, at + 2 * LANES),
            )
            for rank in range(0, _BEST_KEYS, LANES):  # A spare lane has found all that it wants.
                store(
                    best, rank, where(load(packets.blocks, at + KEYS) < math.inf, math.inf, splat(best, -1))
                )
                store(best, _BEST_KEYS + rank, splat(best, 0))
            _descend(best, path, waiting, trees, cloud, centres, k)
            for lane in range(count):
                row = (cloud * rows + index_of(packets.blocks[np.uintp(at + KEYS + lane)])) * k
                for rank in range(k):
                    of, to = rank * LANES + lane, np.uintp(row + rank)
                    found[to] = max(index_of(best[np.uintp(_BEST_KEYS + of)]), 0)
                    if len(distances):
                        distances[to] = math.sqrt(best[np.uintp(of)])
        start = take(queue) * _PACKETS_PER_TASK


@step
def _descend(
    best: Array, path: Array, waiting: Array, trees: Trees, cloud: int, centres: Centres, k: int
) -> None:
    """Visit children in the order of their distance from the packet, if a centre may gain by it."""
    blocks, first_node, node, depth = trees.blocks, trees.first_nodes[cloud], trees.roots[cloud], 0
    box, last = _box_of(centres), (k - 1) * LANES
    reach, ranks = blocks.dtype.type(math.inf), _child_ranks(blocks, node, box)
    while True:
        least = lane_min(ranks)
        if least > reach or least == math.inf:
            if depth == 0:
                return
            depth -= 1
            node, ranks = path[depth], load(waiting, depth * LANES)
            continue
        lane, child = first_lane(ranks == least), first_child(blocks, node)
        at = node * BLOCK + lane
        key = blocks[np.uintp(at + KEYS)]
        ranks = where(load(blocks, node * BLOCK + KEYS) == key, math.inf, ranks)
        x, y = _gaps_to_child(blocks, at, centres[0]), _gaps_to_child(blocks, at + LANES, centres[1])
        squares = squared_length(x, y, _gaps_to_child(blocks, at + 2 * LANES, centres[2]))
        if not any_lane(precede(squares, splat(best, key), load(best, last), load(best, _BEST_KEYS + last))):
            continue
        if child < first_node:
            at = (child + lane) * BLOCK
            _visit_leaf(
                best, blocks, at, lane_bits(_distances_from(box, blocks, at, at) <= reach), centres, k
            )
            reach = lane_max(load(best, last))
        else:
            path[depth] = node
            store(waiting, depth * LANES, ranks)
            depth, node = depth + 1, child + 2 * lane
            ranks = _child_ranks(blocks, node, box)


@step
def _box_of(centres: Centres) -> Box:
    x, y, z = centres
    lows = lane_min(minimum(x, math.inf)), lane_min(minimum(y, math.inf)), lane_min(minimum(z, math.inf))
    return (
        *lows,
        lane_max(maximum(x, -math.inf)),
        lane_max(maximum(y, -math.inf)),
        lane_max(maximum(z, -math.inf)),
    )


@step
def _child_ranks(blocks: Array, node: int, box: Box) -> Vector:
    return _distances_from(box, blocks, node * BLOCK, (node + 1) * BLOCK)


@step
def _distances_from(box: Box, blocks: Array, lows: int, highs: int) -> Vector:
    """Return squared distances to 16 boxes, whose corners start at `lows` and `highs`."""
    x = maximum(load(blocks, lows) - box[3], box[0] - load(blocks, highs))
    y = maximum(load(blocks, lows + LANES) - box[4], box[1] - load(blocks, highs + LANES))
    z = maximum(load(blocks, lows + 2 * LANES) - box[5], box[2] - load(blocks, highs + 2 * LANES))
    return squared_length(maximum(0, x), maximum(0, y), maximum(0, z))


@step
def _gaps_to_child(blocks: Array, at: int, positions: Vector) -> Vector:
    return maximum(blocks[np.uintp(at)], minimum(blocks[np.uintp(at + BLOCK)], positions)) - positions


@step
def _distances_to(blocks: Array, at: int, centres: Centres) -> Vector:
    x, y, z = blocks[np.uintp(at)], blocks[np.uintp(at + LANES)], blocks[np.uintp(at + 2 * LANES)]
    return squared_length(centres[0] - x, centres[1] - y, centres[2] - z)


@step
def _visit_leaf(best: Array, blocks: Array, leaf: int, points: int, centres: Centres, k: int) -> None:
    """Offer each centre the points whose bits are set."""
    d0, d1, d2 = load(best, 0), load(best, LANES), load(best, 2 * LANES)
    k0, k1, k2 = load(best, _BEST_KEYS), load(best, _BEST_KEYS + LANES), load(best, _BEST_KEYS + 2 * LANES)
    while points:
        at = leaf + lowest_bit(points)
        d, key = _distances_to(blocks, at, centres), splat(best, blocks[np.uintp(at + KEYS)])
        first = precede(d, key, d0, k0)
        if k > 1:
            second, third = precede(d, key, d1, k1), precede(d, key, d2, k2)
            k2, d2 = where(second, k1, where(third, key, k2)), maximum(d1, minimum(d, d2))
            k1, d1 = where(first, k0, where(second, key, k1)), maximum(d0, minimum(d, d1))
        k0, d0 = where(first, key, k0), minimum(d, d0)
        points &= points - 1
    for rank, (squares, keys) in enumerate(((d0, k0), (d1, k1), (d2, k2))):
        store(best, rank * LANES, squares)
        store(best, _BEST_KEYS + rank * LANES, keys)
