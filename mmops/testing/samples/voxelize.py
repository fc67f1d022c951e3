from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs

_GRID = [0.8, 1.0, 1.5], [0, -2, -1, 4, 2, 2]
_UNIT_GRID = [1, 1, 1], [0, 0, 0, 4, 3, 2]
_OUTSIDE = [[4, 1, 1], [1, 3, 1], [1, 1, 2], [-0.125, 1, 1], [nan, 1, 1], [1, inf, 1], [1, 1, -inf]]


def _cloud(make: Make, count: int, columns: int = 4) -> Tensor:
    """Return points, of which some lie outside `_GRID`."""
    points = make.uniform(count, columns, low=-1) * 2.2
    points[:, 0] += 2
    return make.coordinate(points, make.dtype)


@sample_inputs("voxelization")
def samples(make: Make) -> Iterator[Sample]:
    points = _cloud(make, 60)
    yield Sample("cloud", (points, *_GRID, 5))
    yield Sample("few points and voxels", (points, *_GRID, 2, 7))
    yield Sample("not deterministic", (points, *_GRID, 5, 20000, False), same_as="cloud")
    yield Sample("fine grid", (points, [1e-5, 1e-5, 1e-5], _GRID[1], 1))
    apart = make.coordinate([[0, 0, 0], [0, 0, 1], [0, 2**15, 0]], make.dtype)
    yield Sample("cells 2^32 apart", (apart, [1, 1, 1], [0, 0, 0, 2**16, 2**16, 2], 2))
    rows = [[3, 0, 1], *_OUTSIDE, [0, 2, 0], [1, 1, 1], [0.5, 2, 0], [3.5, 0, 1], [3.25, 0, 1]]
    voxels = torch.tensor([[[3, 0, 1], [3.5, 0, 1]], [[0, 2, 0], [0.5, 2, 0]]])
    expected = voxels, torch.tensor([[1, 0, 3], [0, 2, 0]]), torch.tensor([2, 2])
    yield Sample("full table", (make.coordinate(rows, make.dtype), *_UNIT_GRID, 2, 2), expected=expected)
    nothing = [each[:0] for each in expected]
    yield Sample("all outside", (make.coordinate(_OUTSIDE, make.dtype), *_UNIT_GRID, 2), expected=nothing)
    yield Sample("no points", (points[:0, :3], *_GRID, 2), expected=nothing)
    yield Sample("several blocks", (_cloud(make, 4500, 5), [0.4, 0.5, 0.5], _GRID[1], 9, 300), large=True)


@sample_inputs("dynamic_voxelization")
def dynamic_samples(make: Make) -> Iterator[Sample]:
    def known(name: str, points: Any, cells: Any, *grid: Any) -> Sample:
        return Sample(name, (make.coordinate(points, make.dtype), *grid), expected=torch.as_tensor(cells))

    yield Sample("cloud", (_cloud(make, 60), *_GRID))
    yield known(
        "on the edges", [[0, 0, 0], [3, 2, 1], [-0.0, 1, 0]], [[0, 0, 0], [1, 2, 3], [0, 1, 0]], *_UNIT_GRID
    )
    yield known("outside", _OUTSIDE, [[-1, -1, -1]] * 7, *_UNIT_GRID)
    rounded = [1, 1, 1], [0, 0, 0, 2.5, 2.25, 1]
    yield known("rounded grid", [[2.75, 0, 0], [0, 2.125, 0]], [[0, 0, 2], [-1, -1, -1]], *rounded)
    yield known("no points", torch.empty(0, 4), torch.empty(0, 3), *_GRID)
    yield Sample("several blocks", (_cloud(make, 4500, 3), [0.05, 0.05, 0.1], _GRID[1]), large=True)


@error_inputs("voxelization")
@error_inputs("dynamic_voxelization")
def errors(make: Make) -> Iterator[ErrorInput]:
    points, (size, bounds) = _cloud(make, 3), _GRID
    yield ErrorInput("columns", (points[:, :2], *_GRID), ValueError, r"at least 3 columns.*\(3, 2\)")
    yield ErrorInput("batch", (points[None], *_GRID), ValueError, r"points .*\(N, C\), got \(1, 3, 4\)")
    yield ErrorInput("no size", (points, [1, 0, 1], bounds), ValueError, "voxel_size must be positive")
    yield ErrorInput("NaN size", (points, [1, nan, 1], bounds), ValueError, "voxel_size must be finite")
    yield ErrorInput("short range", (points, size, bounds[:4]), ValueError, "coors_range must have 6 numbers")
    yield ErrorInput("reversed range", (points, size, [0, 2, -1, 4, -2, 2]), ValueError, "got 5 x -4 x 2")
    yield ErrorInput("too fine", (points, [1e-8] * 3, bounds), ValueError, r"at most 2\*\*62 in all")


@error_inputs("voxelization")
def limit_errors(make: Make) -> Iterator[ErrorInput]:
    yield ErrorInput("no room", (_cloud(make, 3), *_GRID, 0), ValueError, "must be positive or -1, got 0 and")
