"""Finding, for each centre, the k points of the lowest rank, and among equals those of the lowest index.

For the nearest neighbours a point's rank is its squared distance. For a ball query it is the point's key if
the ball holds it. An infinite rank is never taken.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._points.candidates import (
    Candidates,
    candidate_floats,
    candidates_in,
    keep_sorted,
    sort,
    sort_from,
    write_sorted,
)
from mmops.backends.cpu._points.clouds import Clouds, Point, is_finite, point_at
from mmops.backends.cpu._points.ranking import precede
from mmops.backends.cpu._points.tree import (
    BLOCK,
    KEYS,
    MAX_DEPTH,
    Trees,
    build_trees,
    distances_to_children,
    distances_to_points,
    first_child,
)
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Mask,
    Vector,
    any_lane,
    first_lane,
    lane_bits,
    lane_min,
    load,
    lowest_bit,
    splat,
    store,
    where,
)

# Starts a row of a ball query that has yet to be searched.
PENDING = -2
CENTRES_PER_TASK = 64

# With fewer centres to a cloud, dividing it costs more than it saves.
_DIVIDE_FROM = 32
# A search that has visited so many leaves, and k more, gains too little from choosing the next.
_LEAVES_IN_ORDER = 32
_WORK_PER_CENTRE, _WORK_PER_NEIGHBOUR = 2000, 400


class Query(NamedTuple):
    """What to find. A ball has two squared radii, and `no_hit` starts the row of an empty one."""

    k: int
    is_ball: bool = False
    inner: float = 0.0
    outer: float = 0.0
    no_hit: int = 0


def search(found: Array, distances: Array, clouds: Clouds, centres: Clouds, query: Query, rows: int) -> None:
    """Fill `rows` rows of k indices: all of them, or a ball's pending ones. `distances` may be empty."""
    trees = build_trees(clouds, divide=rows >= _DIVIDE_FROM * (len(clouds.bounds) - 1))
    threads = thread_count(rows * (_WORK_PER_CENTRE + _WORK_PER_NEIGHBOUR * query.k))
    run_tasks(_search, threads, found, distances, trees, centres, query)


@step
def in_ball(squares: Vector, query: Query) -> Mask:
    return where(squares == 0, -1, where(squares >= query.inner, squares, math.inf)) < query.outer


@step
def pad_row(found: Array, row: int, count: int, query: Query) -> None:
    """Complete a row that has `count` indices."""
    at = row * query.k
    padding = found[at] if query.is_ball and count else 0
    for slot in range(at + count, at + query.k):
        found[slot] = padding
    if count == 0:
        found[at] = query.no_hit


@kernel
def _search(
    queue: Array, found: Array, distances: Array, trees: Trees, centres: Clouds, query: Query
) -> None:
    k, rows, cloud, blocks = query.k, len(centres.xyz) // 3, 0, trees.blocks
    floats = scratch(blocks, candidate_floats(k))
    candidates = candidates_in(floats)
    path, waiting = indices(MAX_DEPTH), scratch(blocks, MAX_DEPTH * LANES)
    start = take(queue) * CENTRES_PER_TASK
    while start < rows:
        for row in range(start, min(start + CENTRES_PER_TASK, rows)):
            while row >= centres.bounds[cloud + 1]:
                cloud += 1
            if query.is_ball and found[row * k] != PENDING:
                continue
            centre, count = point_at(centres, row), 0
            if is_finite(centre):
                count = _descend(candidates, path, waiting, trees, cloud, centre, query)
            write_sorted(found, row * k, candidates, count)
            pad_row(found, row, count, query)
            for slot in range(k if len(distances) else 0):
                distance = math.sqrt(candidates.sorted_ranks[slot]) if slot < count else math.inf
                distances[row * k + slot] = distance if is_finite(centre) else math.nan
        start = take(queue) * CENTRES_PER_TASK


@step
def _descend(
    candidates: Candidates,
    path: Array,
    waiting: Array,
    trees: Trees,
    cloud: int,
    centre: Point,
    query: Query,
) -> int:
    """Visit the child of the lowest rank first, and none past the k-th point so far. Return the count found.

    `path` holds the nodes above, and `waiting` a vector for each: the ranks of its unvisited children.
    """
    blocks, first_node, k, real = trees.blocks, trees.first_nodes[cloud], query.k, trees.blocks.dtype.type
    count, limit, depth, node = 0, k, 0, trees.roots[cloud]
    last_rank, last_key, ranks = real(math.inf), real(0), _child_ranks(blocks, node, centre, query)
    patience = _LEAVES_IN_ORDER + k
    while True:
        keys = load(blocks, node * BLOCK + KEYS)
        wanted = lane_bits(precede(ranks, keys, last_rank, splat(blocks, last_key)))
        is_done = wanted == 0
        if is_done and depth:
            depth -= 1
            node, ranks = path[depth], load(waiting, depth * LANES)
            continue
        if not is_done:
            lane, child = first_lane(ranks == lane_min(ranks)), first_child(blocks, node)
            unvisited = where(keys == blocks[np.uintp(node * BLOCK + KEYS + lane)], math.inf, ranks)
            if child >= first_node:
                path[depth] = node
                store(waiting, depth * LANES, unvisited)
                depth, node = depth + 1, child + 2 * lane
                ranks = _child_ranks(blocks, node, centre, query)
                continue
            if patience > 0:
                count = _visit_leaf(
                    candidates, count, blocks, child + lane, centre, query, last_rank, last_key
                )
                patience, ranks = patience - 1, unvisited
            else:
                store(waiting, depth * LANES, ranks)
                while wanted and count < limit:
                    lane, wanted = lowest_bit(wanted), wanted & wanted - 1
                    waiting[depth * LANES + lane], leaf = math.inf, child + lane
                    reach = real(query.outer) if query.is_ball else last_rank
                    if any_lane(distances_to_points(blocks, leaf, centre) <= reach):
                        count = _visit_leaf(
                            candidates, count, blocks, leaf, centre, query, last_rank, last_key
                        )
                ranks = load(waiting, depth * LANES)
        if is_done or count >= limit:
            sort(candidates, count)
            if is_done:
                return min(count, k)
            count, limit = k, sort_from(k)
            last_rank, last_key = keep_sorted(candidates, k)


@step
def _child_ranks(blocks: Array, node: int, centre: Point, query: Query) -> Vector:
    squares = distances_to_children(blocks, node, centre)
    if query.is_ball:
        return where(squares <= query.outer, load(blocks, node * BLOCK + KEYS), math.inf)
    return squares


@step
def _visit_leaf(
    candidates: Candidates,
    count: int,
    blocks: Array,
    leaf: int,
    centre: Point,
    query: Query,
    last_rank: float,
    last_key: float,
) -> int:
    ranks, keys = distances_to_points(blocks, leaf, centre), load(blocks, leaf * BLOCK + KEYS)
    if query.is_ball:
        ranks = where(in_ball(ranks, query), keys, math.inf)
    store(candidates.places, 0, ranks)
    lanes = lane_bits(precede(ranks, keys, last_rank, splat(blocks, last_key)))
    while lanes:
        lane = lowest_bit(lanes)
        candidates.ranks[np.uintp(count)] = candidates.places[np.uintp(lane)]
        candidates.keys[np.uintp(count)] = blocks[np.uintp(leaf * BLOCK + KEYS + lane)]
        count, lanes = count + 1, lanes & lanes - 1
    return count
