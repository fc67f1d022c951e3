from collections.abc import Iterator
from math import inf, nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._clouds import choices


@sample_inputs("gather_points")
def gather_samples(make: Make) -> Iterator[Sample]:
    features, indices = make.feature(make.normal(2, 5, 9)), choices(make, 9, 2, 12)
    yield Sample("random", (features, indices))
    yield Sample("int64", (features, indices.long()), same_as="random")
    yield Sample("fewer than the points", (features, indices[:, :4]))
    yield Sample("many", (make.feature(make.normal(2, 9, 90)), choices(make, 90, 2, 300)), large=True)
    yield Sample("wide", (make.feature(make.normal(2, 19, 90)), choices(make, 90, 2, 300)), large=True)
    yield Sample("no indices", (features, indices[:, :0]), expected=torch.empty(2, 5, 0))
    yield Sample("no points", (features[..., :0], 0 * indices), expected=torch.zeros(2, 5, 12))
    yield Sample(
        "out of range",
        (make.feature([[[1, 2]], [[3, 4]]]), make.index([[1, 2], [-1, 2**32]])),
        expected=torch.tensor([[[2, nan]], [[nan, nan]]]),
        host_raises=r"indices\[0, 1\] is 2, but its cloud has 2 points",
    )


@error_inputs("gather_points")
def gather_errors(make: Make) -> Iterator[ErrorInput]:
    features, indices = make.feature(make.normal(2, 5, 9)), choices(make, 9, 2, 4)
    yield ErrorInput("batch", (features, indices[:1]), ValueError, r"indices .*\(2, M\), got \(1, 4\)")
    yield ErrorInput("float indices", (features, indices.float()), TypeError, "indices .*got torch.float32")


@sample_inputs("grouping_operation")
def grouping_samples(make: Make) -> Iterator[Sample]:
    features, indices = make.feature(make.normal(2, 6, 9)), choices(make, 9, 2, 4, 3)
    yield Sample("batched", (features, indices))
    yield Sample("int64", (features, indices.long()), same_as="batched")
    counts = make.index([4, 0, 6, 3], torch.int32), make.index([2, 1, 3, 0], torch.int32)
    stacked = make.index([[3, 0], [1, 1], [0, 0], [5, 2], [0, 4], [5, 5]], torch.int32)
    yield Sample("stacked, with an empty cloud", (make.feature(make.normal(13, 5)), stacked, *counts))
    yield Sample("many", (make.feature(make.normal(2, 9, 90)), choices(make, 90, 2, 20, 15)), large=True)
    yield Sample("wide", (make.feature(make.normal(2, 19, 90)), choices(make, 90, 2, 20, 15)), large=True)
    many = make.feature(make.normal(90, 19)), choices(make, 40, 40, 7)
    yield Sample("many stacked", (*many, make.index([50, 40]), make.index([11, 29])), large=True)
    yield Sample("no centres", (features, indices[:, :0]), expected=torch.empty(2, 6, 0, 3))
    rows, halves = make.feature([[1], [2], [3], [4]]), (make.index([2, 2]), make.index([1, 1]))
    yield Sample(
        "out of its own cloud",
        (rows, make.index([[1, 0], [-1, 2]]), *halves),
        expected=torch.tensor([[[2, 1]], [[nan, nan]]]),
        host_raises=r"indices\[1, 0\] is -1, but its cloud has 2 points",
    )
    yield Sample(
        "wrong counts",
        (rows, make.index([[3, 4], [1, 1]]), make.index([9]), make.index([1])),
        expected=torch.tensor([[[4, nan]], [[nan, nan]]]),
        host_raises=r"features_batch_cnt .* the 4 rows, got \[9\]",
    )


@error_inputs("grouping_operation")
def grouping_errors(make: Make) -> Iterator[ErrorInput]:
    features, indices, counts = make.feature(make.normal(2, 5, 9)), choices(make, 9, 2, 4, 3), make.index([5])
    yield ErrorInput("rank", (features, indices[0]), ValueError, r"indices .*\(2, M, K\), got \(4, 3\)")
    yield ErrorInput("no counts", (features[0], indices[0]), ValueError, r"features .*\(B, C, N\)")
    yield ErrorInput("one count", (features[0], indices[0], None, counts), ValueError, "given together")


@sample_inputs("three_interpolate")
def interpolation_samples(make: Make) -> Iterator[Sample]:
    def drawn(channels: int, points: int, targets: int) -> tuple[torch.Tensor, ...]:
        features = make.feature(make.normal(2, channels, points))
        return features, choices(make, points, 2, targets, 3), make.coordinate(make.uniform(2, targets, 3))

    features, indices, weight = drawn(5, 7, 10)
    yield Sample("random", (features, indices, weight))
    yield Sample("int64", (features, indices.long(), weight), same_as="random")
    yield Sample("many", drawn(9, 60, 200), large=True)
    yield Sample("wide", drawn(19, 60, 300), large=True)
    yield Sample("no targets", (features, indices[:, :0], weight[:, :0]), expected=torch.empty(2, 5, 0))
    line, weights = make.feature([[[1, 2, 4, inf]]]), make.coordinate([[[0.5, 0.25, 0.25]] * 2])
    known = line, make.index([[[0, 1, 2], [3, 0, 0]]]), weights
    yield Sample("not finite", known, expected=torch.tensor([[[2, inf]]]), smooth=False)
    yield Sample(
        "out of range",
        (line, make.index([[[0, 1, 2], [0, 4, 0]]]), weights),
        expected=torch.tensor([[[2, nan]]]),
        host_raises=r"indices\[0, 1, 1\] is 4, but its cloud has 4 points",
    )


@error_inputs("three_interpolate")
def interpolation_errors(make: Make) -> Iterator[ErrorInput]:
    features, indices = make.feature(make.normal(2, 5, 9)), choices(make, 9, 2, 4, 3)
    weight = make.coordinate(make.uniform(2, 4, 3))
    yield ErrorInput("two", (features, indices[..., :2], weight), ValueError, r"indices .*\(2, M, 3\)")
    yield ErrorInput("weight", (features, indices, weight[:, :3]), ValueError, r"weight .*\(2, 4, 3\)")
