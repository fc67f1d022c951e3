from collections.abc import Callable, Iterator
from math import pi
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _boxes3d
from mmops.testing.samples._boxes3d import BOXES_THAT_HOLD_NOTHING, ON_FACES, POINTS_NOT_FINITE, UPRIGHT


def _samples(make: Make, result_of: Callable[[Tensor], Tensor]) -> Iterator[Sample]:
    def known(name: str, points: Any, boxes: Any, inside: Any) -> Sample:
        args = tuple(make.coordinate(each, make.dtype)[None] for each in (points, boxes))
        return Sample(name, args, expected=result_of(torch.as_tensor(inside).int()[None]))

    points, boxes = (each.to(make.dtype) for each in _boxes3d.scene(make, 2, 70, 5))
    yield Sample("scene", (points, boxes))
    yield Sample("float32 boxes", (points, boxes.float()))
    yield known("on the faces", ON_FACES, [UPRIGHT], [[1], [1]] + [[0]] * 6)
    yield known("yaw", [[1, 1, 0], [1, -1, 0]], [[0, 0, 0, 4, 1, 1, pi / 4]], [[1], [0]])
    yield known("two boxes", [[1, 1, 2]], [[9, 9, 9, 1, 1, 1, 0], UPRIGHT, UPRIGHT], [[0, 1, 1]])
    yield known("no height", [[2, 1, 1]], [[2, 1, 1, 4, 2, 0, 0]], [[1]])
    yield known("points not finite", [*POINTS_NOT_FINITE, [2, 1, 2]], [UPRIGHT], [[0]] * 6 + [[1]])
    yield known("boxes that hold nothing", [[2, 1, 2]], [*BOXES_THAT_HOLD_NOTHING, UPRIGHT], [[0] * 7 + [1]])
    yield known("no boxes", ON_FACES, torch.empty(0, 7), torch.empty(8, 0))
    yield known("no points", torch.empty(0, 3), [UPRIGHT], torch.empty(0, 1))
    yield Sample("several blocks", _boxes3d.scene(make, 2, 4200, 35, reach=9), large=True)


def _first_box(inside: Tensor) -> Tensor:
    before = (inside.cumsum(2) == 0).sum(2)
    return before.where(before < inside.shape[2], -1)


@sample_inputs("points_in_boxes_part")
def part_samples(make: Make) -> Iterator[Sample]:
    return _samples(make, _first_box)


@sample_inputs("points_in_boxes_all")
def all_samples(make: Make) -> Iterator[Sample]:
    return _samples(make, torch.clone)


@error_inputs("points_in_boxes_part")
@error_inputs("points_in_boxes_all")
def errors(make: Make) -> Iterator[ErrorInput]:
    points, boxes = _boxes3d.scene(make, 2, 4, 3)
    yield ErrorInput("no batch", (points[0], boxes), ValueError, r"points .*\(B, N, 3\), got \(4, 3\)")
    yield ErrorInput("batch", (points, boxes[:1]), ValueError, r"boxes .*\(2, T, 7\), got \(1, 3, 7\)")
    yield ErrorInput("columns", (points, boxes[..., :6]), ValueError, r"boxes .*got \(2, 3, 6\)")
    yield ErrorInput("integers", (points.long(), boxes), TypeError, "points .*got torch.int64")
