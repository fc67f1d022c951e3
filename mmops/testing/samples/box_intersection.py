from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._polygons import corners_of, rotated_boxes

SQUARE, DIAMOND = [2, 2, -2, 2, -2, -2, 2, -2], [0, -1, 1, 0, 0, 1, -1, 0]


def _drawn(make: Make, batch: int, count: int) -> list[Tensor]:
    corners = corners_of(rotated_boxes(make, 2 * batch * count, 20)).view(2, batch, count, 4, 2)
    corners[0, :, ::2], corners[1, :, ::3] = corners[0, :, ::2].flip(2), corners[1, :, ::3].flip(2)
    return [make.coordinate(each, make.dtype) for each in corners]


@sample_inputs("oriented_box_intersection_2d")
def samples(make: Make) -> Iterator[Sample]:
    def known(name: str, first: Any, second: Any, area: float, outline: Any, smooth: bool = False) -> Sample:
        """Try both orders of the boxes."""
        corners = make.coordinate([first, second], make.dtype).view(1, 2, 4, 2)
        vertices = torch.tensor([*outline, *outline[:2], *[0.0] * 18][:18]).view(9, 2)
        expected = torch.full((1, 2), float(area)), vertices.expand(1, 2, 9, 2)
        return Sample(name, (corners, corners.flip(1)), expected=expected, smooth=smooth)

    drawn = _drawn(make, 2, 9)
    yield Sample("crowd", (*drawn,))
    yield known("one inside the other", DIAMOND, SQUARE, 2, [1, 0, 0, 1, -1, 0, 0, -1])
    octagon = [2, 1, 1, 2, -1, 2, -2, 1, -2, -1, -1, -2, 1, -2, 2, -1]
    yield known("eight vertices", [3 * x for x in DIAMOND], SQUARE, 14, octagon, smooth=True)
    yield known("identical", SQUARE, SQUARE[::-1], 16, SQUARE)
    yield known("shared sides", SQUARE, [0, -2, 5, -2, 5, 2, 0, 2], 8, [2, 2, 0, 2, 0, -2, 2, -2])
    yield known("corners on a side", SQUARE, [2, -1, 3, 0, 2, 1, 1, 0], 1, [2, 1, 1, 0, 2, -1])
    yield known("touching", SQUARE, [2, -1, 5, -1, 5, 1, 2, 1], 0, [])
    yield known("apart", SQUARE, [x + 9 for x in DIAMOND], 0, [], smooth=True)
    yield known("no area", SQUARE, [-1, 0, 1, 1, 1, 1, -1, 0], 0, [])
    spoiled = [each.clone() for each in drawn]
    spoiled[0][0, 1, 2, 0], spoiled[1][1, 3, 0, 1] = nan, inf
    yield Sample("not finite", (*spoiled,), smooth=False)
    nothing = torch.empty(2, 0), torch.empty(2, 0, 9, 2)
    yield Sample("no boxes", (drawn[0][:, :0], drawn[1][:, :0]), expected=nothing)
    yield Sample("many", (*_drawn(make, 2, 145),), large=True)


@error_inputs("oriented_box_intersection_2d")
def errors(make: Make) -> Iterator[ErrorInput]:
    first, second = _drawn(make, 1, 3)
    yield ErrorInput("flat", (first.flatten(2), second), ValueError, r"corners1 .*4, 2\), got \(1, 3, 8\)")
    yield ErrorInput("count", (first, second[:, :2]), ValueError, r"\(1, 3, 4, 2\), got \(1, 2, 4, 2\)")
