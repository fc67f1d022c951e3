from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._polygons import quadrilaterals

SQUARE, DIAMOND = [0, 0, 8, 0, 8, 8, 0, 8], [4, 0, 8, 4, 4, 8, 0, 4]
DART, BOW_TIE = [0, 0, 4, 4, 8, 0, 4, 8], [0, 0, 8, 8, 8, 0, 0, 8]


@sample_inputs("points_in_polygons")
def samples(make: Make) -> Iterator[Sample]:
    def call(name: str, points: Any, polygons: Any, expected: Any = None, large: bool = False) -> Sample:
        args = make.coordinate(points, make.dtype), make.coordinate(polygons, make.dtype)
        known = None if expected is None else torch.as_tensor(expected, dtype=torch.float32)
        return Sample(name, args, expected=known, large=large)

    yield call("crowd", make.uniform(23, 2, low=-15, high=15), quadrilaterals(make, 19))
    inside = [[1, 1, 0, 0], [1, 1, 0, 1], [1, 1, 1, 0], [1, 1, 1, 1]]
    yield call("shapes", [[4, 2], [1, 4], [4.5, 6], [5, 4]], [SQUARE, DIAMOND, DART, BOW_TIE], inside)
    border = [[0, 0], [8, 8], [0, 4], [8, 4], [4, 0], [4, 8]]
    yield call("on the border", border, [SQUARE, SQUARE[::-1], DIAMOND], torch.zeros(6, 3))
    yield call("on a slanted side", [[2, 2], [6, 2], [4, 4]], [DART, BOW_TIE], torch.zeros(3, 2))
    yield call("in line with a side", [[4.5, 4.5], [3.5, 4.5]], [DART], [[1], [1]])
    yield call("no area", [[3, 3]], [[3] * 8, [0, 0, 8, 8, 4, 4, 1, 1]], [[0, 0]])
    far_off = make.coordinate([[-(2.0**99), -(2.0**99), 8, 0, 8, 8, 0, 8]])
    yield Sample(
        "a corner far off", (make.coordinate([[7, 7], [9, 7]]), far_off), expected=torch.tensor([[1.0], [0]])
    )
    spoiled = [SQUARE, [*SQUARE[:7], inf], [nan, *SQUARE[1:]]]
    yield call("not finite", [[4, 4], [nan, 4], [-inf, 4]], spoiled, [[1, 0, 0], [0] * 3, [0] * 3])
    yield call("no points", torch.empty(0, 2), [SQUARE], torch.empty(0, 1))
    yield call("no polygons", [[4, 4]], torch.empty(0, 8), torch.empty(1, 0))
    yield call("wide", make.uniform(5, 2, low=-9, high=9), quadrilaterals(make, 530), large=True)
    yield call("many", make.uniform(290, 2, low=-30, high=30), quadrilaterals(make, 70, 60), large=True)


@error_inputs("points_in_polygons")
def errors(make: Make) -> Iterator[ErrorInput]:
    points, quads = make.coordinate([[1, 2, 3]]), make.coordinate([SQUARE])
    yield ErrorInput("3D points", (points, quads), ValueError, r"points .*\(N, 2\), got \(1, 3\)")
    yield ErrorInput("triangles", (points[:, :2], quads[:, :6]), ValueError, r"polygons .*8\), got \(1, 6\)")
