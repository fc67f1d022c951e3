from collections.abc import Iterator
from math import inf, nan, pi
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._polygons import nine, point_sets


@sample_inputs("min_area_polygons")
def samples(make: Make) -> Iterator[Sample]:
    def known(name: str, pointsets: Any, expected: Any) -> Sample:
        corners = torch.tensor(expected, dtype=torch.float64)
        return Sample(name, (make.coordinate(pointsets, make.dtype),), expected=corners)

    yield Sample("scattered", (make.coordinate(point_sets(make, 19), make.dtype),))
    angles = make.uniform(40, 9, high=2 * pi)
    on_ellipses = torch.stack([5 * angles.cos(), 4 * angles.sin()], dim=2).flatten(1)
    yield Sample("nine corners", (make.coordinate(on_ellipses, make.dtype),))
    upright, its_corners = nine(1, 2, 3, 3, 7, 2, 7, 5, 4, 5, 1, 5), [7, 2, 1, 2, 1, 5, 7, 5]
    yield known("upright", [upright], [its_corners])
    yield known("turned", [nine(0, 0, 8, 6, 5, 10, -3, 4, 2, 5)], [[8, 6, 0, 0, -3, 4, 5, 10]])
    yield known(
        "equal areas",
        [nine(0, 0, 6, 0, 2, 5), nine(0, 0, 8, 2, 2, 7)],
        [[6, 0, 0, 0, 0, 5, 6, 5], [8, 2, 0, 0, -26 / 17, 104 / 17, 110 / 17, 138 / 17]],
    )
    lines = [nine(1, 1, 5, 3, 3, 2), nine(2, 1, 2, 7, 2, 3), nine(0, 4, 4, 0, 1, 3)]
    yield known(
        "on a line", lines, [[5, 3, 1, 1, 1, 1, 5, 3], [2, 1, 2, 1, 2, 7, 2, 7], [4, 0, 4, 0, 0, 4, 0, 4]]
    )
    yield known("one point", [nine(3, 4)], [[3, 4] * 4])
    spoiled = [[*upright[:17], nan], [-inf, *upright[1:]], upright]
    yield known("not finite", spoiled, [[nan] * 8, [nan] * 8, its_corners])
    yield Sample("no point sets", (make.coordinate(torch.empty(0, 18)),), expected=torch.empty(0, 8))
    yield Sample("many", (make.coordinate(point_sets(make, 290), make.dtype),), large=True)


@error_inputs("min_area_polygons")
def errors(make: Make) -> Iterator[ErrorInput]:
    points = make.coordinate(point_sets(make, 2)).view(2, 9, 2)
    yield ErrorInput("not flat", (points,), ValueError, r"pointsets .*\(N, 18\), got \(2, 9, 2\)")
