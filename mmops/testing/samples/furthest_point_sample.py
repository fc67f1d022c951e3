from collections.abc import Iterator
from math import nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._clouds import along_x, cloud, diverged, lattice


@sample_inputs("furthest_point_sample")
def samples(make: Make) -> Iterator[Sample]:
    xyz = cloud(make, 2, 70)
    yield Sample("random", (xyz, 6))
    yield Sample("ties", (lattice(make, 1, 40), 9))
    yield Sample("many samples", (lattice(make, 1, 520, side=9), 64), large=True)
    yield Sample("many points", (lattice(make, 2, 4200, side=20), 4), large=True)
    line = along_x(make, 0, 2e6, 3e6, 3e6)
    yield Sample("far apart, and too few", (line, 5), expected=torch.tensor([[0, 2, 1, 0, 0]]))
    yield Sample("not finite", (diverged(make), 5), expected=torch.tensor([[0, 1, 5, 3, 0]]))
    yield Sample("no samples", (xyz, 0), expected=torch.empty(2, 0))
    yield Sample("no points", (xyz[:, :0], 2), expected=torch.zeros(2, 2))


@error_inputs("furthest_point_sample")
def errors(make: Make) -> Iterator[ErrorInput]:
    points = make.coordinate(make.uniform(2, 5, 4))
    yield ErrorInput("columns", (points, 2), ValueError, r"points_xyz .*\(B, N, 3\), got \(2, 5, 4\)")
    yield ErrorInput("count", (points[..., :3], -1), ValueError, "num_points must be at least 0")


@sample_inputs("furthest_point_sample_with_features")
def feature_samples(make: Make) -> Iterator[Sample]:
    yield Sample("random", (make.coordinate(make.normal(2, 5, 70)), 4))
    yield Sample("ties", (lattice(make, 1, 40).mT, 5))
    yield Sample("many points", (make.coordinate(make.normal(1, 4, 2100)), 3), large=True)
    yield Sample("not finite", (diverged(make).mT[:, :1], 5), expected=torch.tensor([[0, 1, 5, 3, 0]]))


@error_inputs("furthest_point_sample_with_features")
def feature_errors(make: Make) -> Iterator[ErrorInput]:
    yield ErrorInput("rank", (cloud(make, 5), 2), ValueError, r"features .*\(B, C, N\), got \(5, 3\)")


@sample_inputs("furthest_point_sample_with_dist")
def distance_samples(make: Make) -> Iterator[Sample]:
    yield Sample("asymmetric", (make.coordinate(make.uniform(2, 21, 21) * (1 - torch.eye(21))), 4))
    ties = make.uniform(1, 150, 150, low=1, high=9).floor() * (1 - torch.eye(150))
    yield Sample("many points", (make.coordinate(ties, make.dtype), 8), large=True)
    matrix = make.coordinate([[[0, nan, 1, nan], [nan] * 4, [1, nan, 0, 5], [2, nan, 5, 0]]])
    ones = make.coordinate([[[1, 2], [2, 3]]])
    yield Sample("no more samples than points", (ones, 4), expected=torch.tensor([[0, 1, 0, 0]]))
    yield Sample("NaN", (matrix, 4), expected=torch.tensor([[0, 3, 2, 0]]))


@error_inputs("furthest_point_sample_with_dist")
def distance_errors(make: Make) -> Iterator[ErrorInput]:
    yield ErrorInput("not square", (cloud(make, 2, 5), 2), ValueError, r"\(B, 5, 5\), got \(2, 5, 3\)")
