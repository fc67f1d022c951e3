from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._polygons import nine, point_sets, quadrilaterals

SQUARE, DART = [0, 0, 8, 0, 8, 8, 0, 8], [0, 0, 4, 4, 8, 0, 4, 8]
GRID = [4, 4, 4, 0, 0, 4, 8, 4, 4, 8, 8, 8, 0, 0, 0, 8, 8, 0]
# Every point is a corner. The area is 53.
NONAGON = [0, 2, 8, 2, 1, 7, 2, 0, 7, 7, 0, 5, 6, 0, 4, 8, 8, 5]
NO_AREA = [nine(3, 3), nine(1, 1, 2, 2, 5, 5), nine(2, 1, 2, 7, 2, 3)]
NOT_FINITE = [[*GRID[:17], nan], [inf, *GRID[1:]]]


def _call(make: Make, name: str, pointsets: Any, polygons: Any, **options: Any) -> Sample:
    return Sample(name, (make.coordinate(pointsets, make.dtype), make.coordinate(polygons)), **options)


@sample_inputs("convex_iou")
def iou_samples(make: Make) -> Iterator[Sample]:
    def known(name: str, pointsets: Any, polygons: Any, expected: Any) -> Sample:
        return _call(make, name, pointsets, polygons, expected=torch.tensor(expected, dtype=torch.float64))

    yield _call(make, "crowd", point_sets(make, 19), quadrilaterals(make, 5))
    windings = [SQUARE, SQUARE[::-1], [0, 0, 8, 8, 8, 0, 0, 8], DART]
    yield known("points on the sides", [GRID], windings, [[1, 1, 1, 0.25]])
    yield known("nine corners", [NONAGON], [SQUARE], [[53 / 64]])
    bowl = [value for x in range(8) for value in (x, (x - 4) ** 2)]
    yield _call(make, "only the last corner meets", [[*bowl, 2, 30]], [[0, 20, 8, 20, 8, 28, 0, 28]])
    yield known("apart or touching", [GRID], [[x + 20 for x in SQUARE], [8, 0, 9, 0, 9, 8, 8, 8]], [[0, 0]])
    yield known("no area", [*NO_AREA, GRID], [SQUARE, [3] * 8], [[0, 0]] * 3 + [[1, 0]])
    yield known("not finite", [*NOT_FINITE, GRID], [SQUARE, [*DART[:7], -inf]], [[nan, nan]] * 2 + [[1, nan]])
    yield _call(make, "no point sets", torch.empty(0, 18), [SQUARE], expected=torch.empty(0, 1))
    yield _call(make, "no polygons", [GRID], torch.empty(0, 8), expected=torch.empty(1, 0))
    yield _call(make, "many", point_sets(make, 290, 200), quadrilaterals(make, 70, 200), large=True)


@sample_inputs("convex_giou")
def giou_samples(make: Make) -> Iterator[Sample]:
    yield _call(make, "crowd", point_sets(make, 19), quadrilaterals(make, 19))
    # Inside the square, the value is the hull's area over 64.
    by_points = torch.tensor([[-0.5, -1, 1.5, 0, -1, 1] + [0] * 12]) / 64
    triangle = nine(2, 2, 4, 4, 2, 5)
    yield _call(make, "repeated points", [triangle], [SQUARE], expected=(torch.tensor([3 / 64]), by_points))
    yield _call(make, "along the diagonals", [triangle, triangle], [SQUARE, SQUARE[2:] + SQUARE[:2]])
    yield _call(make, "along the sides", [GRID, NONAGON, GRID], [SQUARE, SQUARE[::-1], DART])
    yield _call(make, "thirteen corners", [NONAGON], [[4, -0.5, 8.5, 3.5, 0.25, 6.25, -0.25, 3.5]])
    yield _call(make, "apart", [NONAGON], [[x + 20 for x in DART]])
    yield _call(make, "no area", [*NO_AREA, GRID, nine(3, 3)], [DART] * 3 + [[9] * 8, [3] * 8])
    yield _call(make, "a triangle", [NONAGON] * 2, [[1, 1, 5, 1, 9, 1, 3, 9], [1, 1, 1, 1, 9, 2, 3, 9]])
    yield _call(make, "not finite", [*NOT_FINITE, GRID, triangle], [DART, DART, [nan, *DART[1:]], SQUARE])
    nothing = torch.empty(0), torch.empty(0, 18)
    yield _call(make, "no point sets", nothing[1], torch.empty(0, 8), expected=nothing)
    yield _call(make, "many", point_sets(make, 290), quadrilaterals(make, 290), large=True)


@error_inputs("convex_iou")
def iou_errors(make: Make) -> Iterator[ErrorInput]:
    sets, quads = make.coordinate([GRID]), make.coordinate([SQUARE])
    yield ErrorInput("eight points", (sets[:, :16], quads), ValueError, r"pointsets .*18\), got \(1, 16\)")
    yield ErrorInput("rotated boxes", (sets, quads[:, :5]), ValueError, r"polygons .*8\), got \(1, 5\)")


@error_inputs("convex_giou")
def giou_errors(make: Make) -> Iterator[ErrorInput]:
    sets, quads = make.coordinate([GRID]), make.coordinate([SQUARE, DART])
    yield ErrorInput("count", (sets, quads), ValueError, r"polygons .*\(1, 8\), got \(2, 8\)")
