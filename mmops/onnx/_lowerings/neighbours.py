"""Searching and sampling clouds, from the distances of all pairs."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import cloud_of_each_row, first_hits, rows_of_batch
from mmops.onnx._value import Size, Value


def _squared_distances(centres: Value, points: Value, columns: Size = 3) -> Value:
    """Take `(..., M, D)` and `(..., N, D)` to `(..., M, N)`, adding the columns in the kernels' order."""

    def square(column: Size) -> Value:
        difference = centres[..., None, column] - points[..., None, :, column]
        return difference * difference

    return points.graph.repeat(columns - 1, lambda at, total: [total + square(at + 1)], square(0))[0]


def _nearest(points: Value, centres: Value, k: int) -> tuple[Value, Value]:
    padded = points.pad((0, k), (0, 0), value=math.inf)
    squares, indices = _squared_distances(centres, padded, points.fixed_size(2)).topk(k, largest=False)
    return squares, indices.where(squares < math.inf, 0)


@lowering("knn")
def knn(xyz: Value, centres: Value, k: int) -> Value:
    return _nearest(xyz, centres, k)[1].permute(0, 2, 1)


@lowering("three_nn")
def three_nn(target: Value, source: Value) -> tuple[Value, Value]:
    squares, indices = _nearest(source, target, 3)
    return squares.apply("Sqrt"), indices


@lowering("ball_query")
def ball_query(
    xyz: Value,
    centres: Value,
    counts: Value | None,
    centre_counts: Value | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> Value:
    graph, points, squares = xyz.graph, xyz.size(-2), _squared_distances(centres, xyz)
    inner, outer = (xyz.like(radius) * radius for radius in (min_radius, max_radius))
    hits = (squares >= inner) & (squares < outer) | squares.eq(0)
    starts = no_hit = graph.constant(0)
    if counts is not None and centre_counts is not None:
        starts, ends = cloud_of_each_row(counts, centre_counts, centres.size(0))
        hits = hits & (graph.arange(points) >= starts) & (graph.arange(points) < ends)
        no_hit = graph.constant([-1] + [0] * (sample_num - 1))
    found = first_hits(hits, sample_num)
    found = found.where(found < points, found[..., :1])
    return (found - starts).where(found < points, no_hit)


@lowering("furthest_point_sample")
def furthest_point_sample(points: Value, count: int) -> Value:
    return _sample(points, count, lambda taken: _squared_distances(taken, points)[:, 0])


@lowering("furthest_point_sample_with_features")
def furthest_point_sample_with_features(features: Value, count: int) -> Value:
    rows = features.permute(0, 2, 1)
    return _sample(rows, count, lambda taken: ((rows - taken) * (rows - taken)).sum(2))


@lowering("furthest_point_sample_with_dist")
def furthest_point_sample_with_dist(distances: Value, count: int) -> Value:
    return _sample(distances, count, lambda taken: taken[:, 0])


def _sample(rows: Value, count: int, distances_from: Callable[[Value], Value]) -> Value:
    """`rows` is `(B, N, D)`, and `distances_from` takes one row of each cloud, `(B, 1, D)`."""
    graph, (clouds, points, _) = rows.graph, rows.shape

    def take_one(number: Value, nearest: Value, samples: Value) -> list[Value]:
        nearest = nearest.minimum(distances_from(rows_of_batch(rows, samples[:, number, None])))
        taken = nearest.argmax(1).where(nearest.amax(1) > 0, 0)
        return [nearest, taken[:, None].where(graph.arange(samples.size(1)).eq(number + 1), samples)]

    state = graph.full([clouds, points], math.inf, rows.dtype), graph.full([clouds, count], 0, torch.int64)
    return graph.repeat((points.minimum(count) - 1).maximum(0), take_one, *state)[1]
