from collections.abc import Iterator
from math import inf, nan

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._clouds import along_x, cloud, diverged, lattice


def _sphere(make: Make) -> Tensor:
    """The 1,056 points with whole coordinates on one sphere, in no order."""
    plane = torch.cartesian_prod(*[torch.arange(-55, 56, dtype=torch.float64)] * 2)
    heights = (3134 - plane.square().sum(1, keepdim=True)).sqrt()
    upper = torch.cat([plane, heights], 1)[(heights.frac() == 0)[:, 0] & (heights[:, 0] > 0)]
    return make.coordinate(torch.cat([upper, -upper])[None, make.uniform(2 * len(upper)).argsort()])


@sample_inputs("knn")
def samples(make: Make) -> Iterator[Sample]:
    xyz, centres = cloud(make, 2, 40), cloud(make, 2, 3)
    yield Sample("five", (5, xyz, centres))
    yield Sample("two", (2, xyz, centres))
    yield Sample("transposed", (5, xyz.mT, centres.mT, True), same_as="five")
    yield Sample("ties", (9, lattice(make, 1, 50), lattice(make, 1, 3)))
    yield Sample("two dtypes", (1, xyz, make.coordinate(centres.cpu(), torch.float32)))
    yield Sample("many points", (4, lattice(make, 1, 300, side=9), lattice(make, 1, 33, side=9)), large=True)
    yield Sample("many neighbours", (135, lattice(make, 1, 150), lattice(make, 1, 1)), large=True)
    yield Sample("few of many", (2, lattice(make, 1, 140), lattice(make, 1, 75)), large=True)
    yield Sample("small clouds", (3, lattice(make, 3, 128), lattice(make, 3, 37)), large=True)
    yield Sample("all equally far", (9, _sphere(make), along_x(make, *[0] * 32)), large=True)
    features = make.coordinate(make.uniform(2, 140, 7, high=3).floor())
    yield Sample("among features", (3, features[:, :21], features[:, 21:26]))
    yield Sample("among many features", (20, features, features[:, :18]), large=True)
    features = make.coordinate(make.uniform(1, 140, 7, high=50).floor())
    yield Sample("among features that seldom tie", (5, features, features[:, :18]), large=True)
    line = along_x(make, 0, 3e6, 2e6)
    expected = torch.tensor([[[0, 1, 2], [2, 2, 1], [1, 0, 0], [0, 0, 0]]])
    yield Sample("far from themselves, and too few", (4, line), expected=expected)
    expected = torch.tensor([[[3, 0], [5, 0], [1, 0], [0, 0]]])
    yield Sample("not finite", (4, diverged(make), along_x(make, 3, nan)), expected=expected)
    yield Sample("no points", (2, xyz[:, :0], centres), expected=torch.zeros(2, 2, 3))
    yield Sample("no centres", (2, xyz, centres[:, :0]), expected=torch.empty(2, 2, 0))


@error_inputs("knn")
def errors(make: Make) -> Iterator[ErrorInput]:
    xyz = cloud(make, 2, 5)
    yield ErrorInput("k", (0, xyz), ValueError, "k must be at least 1")
    yield ErrorInput("rank", (1, xyz[0]), ValueError, r"xyz .*\(B, N, D\), got \(5, 3\)")
    yield ErrorInput(
        "dimensions", (1, xyz, xyz[..., :2]), ValueError, r"center_xyz .*\(2, M, 3\), got \(2, 5, 2\)"
    )
    yield ErrorInput("integers", (1, xyz.long()), TypeError, "xyz .*got torch.int64")
    huge = xyz[:1, :1].expand(1, 2**31, 3)
    yield ErrorInput("past int32", (1, huge, xyz[:1]), ValueError, "at most 2,000,000,000 points")


@sample_inputs("three_nn")
def three_nn_samples(make: Make) -> Iterator[Sample]:
    target, source = cloud(make, 2, 9), cloud(make, 2, 20)
    yield Sample("random", (target, source))
    yield Sample("ties", (lattice(make, 1, 9), lattice(make, 1, 40)))
    yield Sample("two dtypes", (make.coordinate(target.cpu(), torch.float32), source))
    yield Sample("many points", (cloud(make, 2, 150), cloud(make, 2, 270)), large=True)
    yield Sample("many ties", (lattice(make, 1, 700, side=7), lattice(make, 1, 300, side=7)), large=True)
    expected = torch.tensor([[[1, 2, inf]]]), torch.tensor([[[1, 0, 0]]])
    yield Sample("too few", (along_x(make, 0), along_x(make, 2, -1)), expected=expected)
    expected = torch.tensor([[[1, 1, 2], [nan] * 3]]), torch.tensor([[[3, 5, 1], [0, 0, 0]]])
    yield Sample("not finite", (along_x(make, 3, inf), diverged(make)), expected=expected)
    expected = torch.tensor([[[inf] * 3, [nan] * 3]]), torch.zeros(1, 2, 3)
    yield Sample("no sources", (along_x(make, 3, nan), source[:1, :0]), expected=expected)
    yield Sample("no targets", (target[:, :0], source), expected=(torch.empty(2, 0, 3),) * 2)


@error_inputs("three_nn")
def three_nn_errors(make: Make) -> Iterator[ErrorInput]:
    xyz = cloud(make, 2, 5)
    yield ErrorInput("columns", (xyz[..., :2], xyz), ValueError, r"target .*\(2, M, 3\), got \(2, 5, 2\)")
    yield ErrorInput("rank", (xyz, xyz[0]), ValueError, r"source .*\(B, N, 3\), got \(5, 3\)")
