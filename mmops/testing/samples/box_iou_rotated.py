from collections.abc import Iterator
from math import inf, nan, pi
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _polygons


def _known(make: Make, name: str, first: Any, second: Any, expected: Any, **options: Any) -> Sample:
    boxes = (make.coordinate(first, make.dtype), make.coordinate(second, make.dtype))
    return Sample(name, boxes, options, expected=torch.as_tensor(expected, dtype=torch.float64))


def _drawn(make: Make, boxes: Tensor) -> Iterator[Sample]:
    first, second = make.coordinate(boxes[:19], make.dtype), make.coordinate(boxes[19:], make.dtype)
    yield Sample("crowd", (first, second))
    yield Sample("aligned", (first, second[:19], "iou", True))
    yield Sample("iof", (first[:3], second, "iof"))
    yield Sample("aligned iof", (first, second[:19], "iof", True))
    yield Sample("float32 partners", (first[:5], make.coordinate(boxes[19:26], torch.float32)))
    yield Sample("no rows", (first[:0], second), expected=torch.empty(0, len(second)))
    yield Sample("no columns", (first, second[:0]), expected=torch.empty(19, 0))
    yield Sample("no pairs", (first[:0], second[:0], "iou", True), expected=torch.empty(0))


@sample_inputs("box_iou_rotated")
def rotated_samples(make: Make) -> Iterator[Sample]:
    boxes = _polygons.rotated_boxes(make, 56)
    yield from _drawn(make, boxes)
    few = make.coordinate(boxes[:9], make.dtype)
    yield Sample("anticlockwise", (few[:4], few[4:]), {"clockwise": False})
    twins = [[0, 0, 180.6422271729, 136.3633728027, 0.9559648633], [6e4, -6e4, 1e-3, 2000, 1.7708]]
    yield _known(make, "identical", twins, twins, [1, 1], aligned=True)
    box = [3, 4, 6, 2, 0]
    neighbours = [[9, 4, 6, 2, 0], [9, 6, 6, 2, 0], [6, 4, 6, 2, 0], [3, 4, 3, 2, 0], [3, 4, 12, 8, 0]]
    yield _known(make, "shared sides", [box], neighbours, [[0, 0, 1 / 3, 1 / 2, 1 / 8]])
    yield _known(make, "shared sides, iof", [box], neighbours, [[0, 0, 1 / 2, 1 / 2, 1]], mode="iof")
    scored = [[10, 10, 4, 2, 0, 0.9], [11, 10, 4, 2, 0, 0.8]]
    yield _known(make, "boxes with a score", scored, [[10, 10, 4, 2, 0]], [[1], [0.6]])
    yield _known(make, "octagon", [[0, 0, 2, 2, 0]], [[0, 0, 2, 2, pi / 4]], [[0.5**0.5]])
    yield _known(make, "half turn by signs", [box], [[3, 4, -6, -2, 0]], [[1]])
    flat, diverged = [*_polygons.NO_AREA, box], [*_polygons.NOT_FINITE, box, _polygons.NO_AREA[0]]
    for mode in ("iou", "iof"):
        yield _known(make, f"no area, {mode}", flat, flat, [[0] * 4] * 3 + [[0, 0, 0, 1]], mode=mode)
    expected = [[nan] * 5] * 3 + [[nan, nan, nan, 1, 0], [nan, nan, nan, 0, 0]]
    yield _known(make, "not finite", diverged, diverged, expected)
    yield _known(make, "not finite, aligned", [box] * 5, diverged, expected[3], aligned=True)
    huge = make.coordinate([[0, 0, 1e30, 1e30, 0.5], [1e30, 4, 6, 2, 0], [3, 4, 1, 1, 1e30]])
    covered = torch.tensor([[1, 0, 1 / 12]])
    yield Sample("huge", (make.coordinate([box]), huge, "iof"), expected=covered)
    many = make.coordinate(_polygons.rotated_boxes(make, 570, 200), make.dtype)
    yield Sample("hundreds a side", (many[:270], many[270:]), large=True)


@sample_inputs("box_iou_quadri")
def quadri_samples(make: Make) -> Iterator[Sample]:
    yield from _drawn(make, _polygons.quadrilaterals(make, 56))
    square, backwards = [0, 0, 4, 0, 4, 4, 0, 4], [0, 4, 4, 4, 4, 0, 0, 0]
    orders = [square, backwards, [0, 0, 4, 0, 0, 4, 4, 4], [0, 0, 4, 4, 4, 0, 0, 4]]
    yield _known(make, "corner orders", orders, orders, torch.ones(4, 4))
    darts = [[0, 0, 4, 0, 1, 1, 0, 4], [4, 0, 1, 1, 0, 4, 0, 0]]
    notch = [1.5, 1.5, 2, 1.5, 2, 2, 1.5, 2]
    yield _known(make, "not convex", darts, [square, notch, *darts], [[1 / 4, 0, 1, 1]] * 2)
    triangles = [[0, 0, 0, 0, 4, 0, 0, 4], [0, 0, 4, 0, 2, 2, 0, 4], [0, 0, 2, 0, 4, 0, 0, 4]]
    yield _known(make, "triangles", triangles, [square, *triangles], [[1 / 2, 1, 1, 1]] * 3)
    flat = [[1] * 8, [0, 0, 1, 1, 3, 3, 2, 2], square]
    yield _known(make, "no area", flat, flat, [[0, 0, 0], [0, 0, 0], [0, 0, 1]], mode="iof")
    diverged = [[*square[:7], nan], [inf, *square[1:]], square]
    yield _known(make, "not finite", diverged, diverged, [[nan] * 3, [nan] * 3, [nan, nan, 1]])
    square = [0, 0, 2, 0, 2, 2, 0, 2]
    yield _known(make, "boxes with a score", [square], [[*square, 0.9]], [[1]])
    many = make.coordinate(_polygons.quadrilaterals(make, 570, 200), make.dtype)
    yield Sample("hundreds a side", (many[:270], many[270:]), large=True)


def _errors(boxes: Tensor) -> Iterator[ErrorInput]:
    columns = boxes.shape[1]
    yield ErrorInput(
        "columns", (boxes[:, :4], boxes), ValueError, rf"bboxes1 .*\(N, {columns}\), got \(6, 4\)"
    )
    yield ErrorInput(
        "rank", (boxes, boxes[0]), ValueError, rf"bboxes2 .*\(M, {columns}\), got \({columns},\)"
    )
    yield ErrorInput(
        "count", (boxes, boxes[:5], "iou", True), ValueError, r"bboxes2 .*\(6, \d\), got \(5, \d\)"
    )
    yield ErrorInput("dtype", (boxes.long(), boxes), TypeError, "bboxes1 .*got torch.int64")
    yield ErrorInput("device", (boxes, torch.empty(6, columns, device="meta")), ValueError, "bboxes2 .*meta")
    yield ErrorInput(
        "mode", (boxes, boxes, "giou"), ValueError, "mode must be one of 'iou', 'iof', got 'giou'"
    )


@error_inputs("box_iou_rotated")
def rotated_errors(make: Make) -> Iterator[ErrorInput]:
    return _errors(make.coordinate(_polygons.rotated_boxes(make, 6)))


@error_inputs("box_iou_quadri")
def quadri_errors(make: Make) -> Iterator[ErrorInput]:
    return _errors(make.coordinate(_polygons.quadrilaterals(make, 6)))
