from collections.abc import Iterator
from math import nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _polygons


@sample_inputs("diff_iou_rotated_2d")
def samples(make: Make) -> Iterator[Sample]:
    def known(name: str, first: Any, second: Any, expected: list[float], smooth: bool = False) -> Sample:
        boxes = (make.coordinate([first], make.dtype), make.coordinate([second], make.dtype))
        return Sample(name, boxes, expected=torch.tensor([expected], dtype=torch.float64), smooth=smooth)

    drawn = [make.coordinate(_polygons.rotated_boxes(make, 22, 20).view(2, 11, 5), make.dtype) for _ in "12"]
    yield Sample("crowd", (*drawn,))
    box, large = [3, 4, 6, 2, 0], [2, 5, 20, 30, 1]
    yield known("one inside the other", [box, large], [large, box], [0.02, 0.02], smooth=True)
    yield known("parallel sides", [box], [[5, 5, 4, 3, 0]], [4.5 / 19.5], smooth=True)
    yield known("apart", [box], [[30, 4, 6, 2, 1]], [0], smooth=True)
    # Identical boxes have no gradient, and the last pair gives the comparison its scale.
    yield known("identical", [box, large, box], [box, large, [6, 4, 6, 2, 0]], [1, 1, 1 / 3])
    yield known("touching", [box], [[9, 4.5, 6, 2, 0]], [0])
    yield known("no area", [*_polygons.NO_AREA, box], [box, *_polygons.NO_AREA], [0] * 4)
    yield known("not finite", [*_polygons.NOT_FINITE, box], [box, box, box, large], [nan, nan, nan, 0.02])
    yield Sample("no boxes", (drawn[0][:, :0], drawn[1][:, :0]), expected=torch.empty(2, 0))
    many = make.coordinate(_polygons.rotated_boxes(make, 2100, 20).view(2, 3, 350, 5), make.dtype)
    yield Sample("over a thousand pairs", (many[0], many[1]), large=True)


@error_inputs("diff_iou_rotated_2d")
def errors(make: Make) -> Iterator[ErrorInput]:
    boxes = make.coordinate(_polygons.rotated_boxes(make, 6))
    yield ErrorInput("no batch", (boxes, boxes), ValueError, r"box1 .*\(B, N, 5\), got \(6, 5\)")
    yield ErrorInput("count", (boxes[None], boxes[None, :4]), ValueError, r"\(1, 6, 5\), got \(1, 4, 5\)")
