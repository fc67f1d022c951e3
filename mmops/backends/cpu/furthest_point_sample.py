"""Furthest point sampling, a cloud to a thread.

Each point keeps its squared distance to the nearest sample. In a k-d tree, each child of a node also keeps
the largest of its points', so that a new sample visits only the boxes that it is nearer to than that.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.clouds import Clouds, Point, as_clouds, point_at
from mmops.backends.cpu._points.ranking import index_of
from mmops.backends.cpu._points.tree import (
    BLOCK,
    KEYS,
    MAX_DEPTH,
    Trees,
    build_trees,
    distances_to_children,
    distances_to_points,
    first_child,
    first_leaf,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, as_array, flat
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Vector,
    first_lane,
    lane_bits,
    lane_max,
    lane_min,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
    where,
    whole_vectors,
)

# With fewer samples or points, measuring to every point is quicker than a tree.
_TREE_FROM_SAMPLES, _TREE_FROM_POINTS = 64, 512
_PROBED_POINTS = 32
_WORK_PER_POINT = 400
# Points whose distances are summed over the channels together, in registers.
_RUN = 4 * LANES


@backend.kernel("furthest_point_sample", dtypes=memory.WIDE_DTYPES, memory_format=torch.preserve_format)
def furthest_point_sample(points: Tensor, count: int) -> Tensor:
    batch, size, _ = points.shape
    if count < _TREE_FROM_SAMPLES or size < _TREE_FROM_POINTS or _look_all_equal(points):
        return _sample_exhaustively(points.transpose(1, 2).contiguous(), count, is_matrix=False)
    samples, clouds = points.new_zeros(batch, count, dtype=torch.int32), as_clouds(points, points.dtype)
    trees = build_trees(clouds)
    nearest = memory.empty((len(trees.blocks) // BLOCK * LANES,), points.dtype)
    threads = min(thread_count(_WORK_PER_POINT * batch * size), batch)
    run_tasks(_sample_trees, threads, flat(samples), flat(nearest), trees, clouds, count)
    return samples


@backend.kernel("furthest_point_sample_with_features", dtypes=memory.WIDE_DTYPES)
def furthest_point_sample_with_features(features: Tensor, count: int) -> Tensor:
    return _sample_exhaustively(features, count, is_matrix=False)


@backend.kernel("furthest_point_sample_with_dist", dtypes=memory.WIDE_DTYPES)
def furthest_point_sample_with_dist(distances: Tensor, count: int) -> Tensor:
    return _sample_exhaustively(distances, count, is_matrix=True)


def _look_all_equal(points: Tensor) -> bool:
    """A scan ends with the distinct points, and so before a tree of equal ones would be built."""
    some = as_array(points)[:, :: points.shape[1] // _PROBED_POINTS]
    return bool((some == some[:, :1]).all())


def _sample_exhaustively(input: Tensor, count: int, is_matrix: bool) -> Tensor:
    batch, rows, size = input.shape
    samples = input.new_zeros(batch, count, dtype=torch.int32)
    threads = min(thread_count(2 * batch * count * size * (1 if is_matrix else rows)), batch)
    run_tasks(_sample_all_points, threads, flat(samples), flat(input), rows, size, count, is_matrix)
    return samples


@kernel
def _sample_trees(
    queue: Array, samples: Array, nearest: Array, trees: Trees, clouds: Clouds, count: int
) -> None:
    """`nearest` has a vector for each block. A node's second one holds the keys of the furthest points."""
    path, unvisited = indices(MAX_DEPTH), indices(MAX_DEPTH)
    cloud = take(queue)
    while cloud < len(trees.roots):
        start, first_node, sample = clouds.bounds[cloud], trees.first_nodes[cloud], 0
        for block in range(first_leaf(start, cloud), trees.roots[cloud] + 2):
            if block > first_node and (block - first_node) % 2:
                store(nearest, block * LANES, load(trees.blocks, (block - 1) * BLOCK + KEYS))
            else:
                is_used = load(trees.blocks, block * BLOCK + KEYS) < math.inf
                store(nearest, block * LANES, where(is_used, splat(nearest, math.inf), 0))
        for number in range(1, count):
            point = point_at(clouds, start + sample)
            distance, key = _add_sample(nearest, path, unvisited, trees, cloud, point)
            if distance == 0:
                break
            samples[cloud * count + number] = sample = index_of(key)
        cloud = take(queue)


@step
def _add_sample(
    nearest: Array, path: Array, unvisited: Array, trees: Trees, cloud: int, point: Point
) -> tuple[float, float]:
    """Return the distance and the key of the point that is then the furthest."""
    blocks, first_node, node, depth = trees.blocks, trees.first_nodes[cloud], trees.roots[cloud], 0
    lanes = lane_bits(distances_to_children(blocks, node, point) < load(nearest, node * LANES))
    while True:
        children = first_child(blocks, node)
        if lanes and children >= first_node:
            path[depth], unvisited[depth] = node, lanes
            node, depth = children + 2 * lowest_bit(lanes), depth + 1
            lanes = lane_bits(distances_to_children(blocks, node, point) < load(nearest, node * LANES))
            continue
        if lanes:
            leaf = children + lowest_bit(lanes)
            distances = minimum(distances_to_points(blocks, leaf, point), load(nearest, leaf * LANES))
            store(nearest, leaf * LANES, distances)
            furthest = _furthest(distances, load(blocks, leaf * BLOCK + KEYS))
        else:
            furthest = _furthest(load(nearest, node * LANES), load(nearest, (node + 1) * LANES))
            if depth == 0:
                return furthest
            depth -= 1
            node, lanes = path[depth], unvisited[depth]
        at = node * LANES + lowest_bit(lanes)
        nearest[at], nearest[at + LANES] = furthest
        lanes &= lanes - 1


@step
def _furthest(distances: Vector, keys: Vector) -> tuple[float, float]:
    largest = lane_max(distances)
    return largest, lane_min(where(distances == largest, keys, math.inf))


@kernel
def _sample_all_points(
    queue: Array, samples: Array, input: Array, rows: int, size: int, count: int, is_matrix: bool
) -> None:
    """A cloud of `input` is `rows` channels, or a matrix of distances."""
    padded = (size + _RUN - 1) & -_RUN
    nearest, cloud = scratch(input, padded), take(queue)
    while cloud * count < len(samples):
        origin, sample = cloud * rows * size, 0
        for at in range(0, padded, LANES):
            poison = splat(input, 0)
            for row in range(0 if is_matrix else rows):
                poison += 0 * load_first(input, origin + row * size + at, size - at)
            store(nearest, at, where(poison == 0, math.inf, splat(input, 0)))
        for at in range(0 if is_matrix else size, padded):
            if at >= size or math.isnan(input[origin + at * size + at]):
                nearest[at] = 0
        for number in range(1, min(count, size)):
            if is_matrix:
                largest = _lower_to_row(nearest, input, origin + sample * size, size)
            else:
                largest = _lower_to_point(nearest, input, origin, rows, size, sample)
            if not largest > 0:
                break
            sample = 0
            while first_lane(load(nearest, sample) == largest) == LANES:
                sample += LANES
            sample += first_lane(load(nearest, sample) == largest)
            samples[cloud * count + number] = sample
        cloud = take(queue)


@step
def _lowered(nearest: Array, at: int, distances: Vector) -> Vector:
    lowered = minimum(distances, load(nearest, at))
    store(nearest, at, lowered)
    return lowered


@step
def _lower_to_row(nearest: Array, matrix: Array, start: int, size: int) -> float:
    largest = splat(nearest, 0)
    for at in range(0, whole_vectors(size), LANES):
        largest = maximum(largest, _lowered(nearest, at, load_first(matrix, start + at, size - at)))
    return lane_max(largest)


@step
def _lower_to_point(nearest: Array, input: Array, origin: int, rows: int, size: int, sample: int) -> float:
    largest, whole = splat(nearest, 0), size & -_RUN
    for at in range(0, whole, _RUN):
        a = b = c = d = splat(nearest, 0)
        for row in range(origin, origin + rows * size, size):
            own, run = input[row + sample], row + at
            a, b = _plus_square(a, load(input, run) - own), _plus_square(b, load(input, run + LANES) - own)
            c = _plus_square(c, load(input, run + 2 * LANES) - own)
            d = _plus_square(d, load(input, run + 3 * LANES) - own)
        a = maximum(_lowered(nearest, at, a), _lowered(nearest, at + LANES, b))
        c = maximum(_lowered(nearest, at + 2 * LANES, c), _lowered(nearest, at + 3 * LANES, d))
        largest = maximum(largest, maximum(a, c))
    for at in range(whole, size, LANES):
        a = splat(nearest, 0)
        for row in range(origin, origin + rows * size, size):
            a = _plus_square(a, load_first(input, row + at, size - at) - input[row + sample])
        largest = maximum(largest, _lowered(nearest, at, a))
    return lane_max(largest)


@step
def _plus_square(sums: Vector, values: Vector) -> Vector:
    return sums + values * values
