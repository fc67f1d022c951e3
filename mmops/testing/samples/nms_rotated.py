from collections.abc import Callable, Iterator
from math import cos, inf, nan, sin
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _polygons
from mmops.testing.samples.nms import close_scores


def _scored(make: Make, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Give the boxes scores with ties."""
    scores = (make.uniform(len(boxes)) * 64).round() / 64
    return make.coordinate(boxes, make.dtype), make.coordinate(scores, make.dtype)


def _samples(make: Make, draw: Callable[..., Tensor], form: Callable[[Tensor], Tensor]) -> Iterator[Sample]:
    def known(name: str, boxes: Any, scores: Any, kept: list[int], *rest: Any) -> Sample:
        boxes = make.coordinate(form(torch.as_tensor(boxes, dtype=torch.float64)), make.dtype)
        scores = make.coordinate(scores, make.dtype)
        dets = torch.column_stack([boxes.cpu(), scores.cpu()])[kept]
        return Sample(name, (boxes, scores, *rest), expected=(dets, torch.tensor(kept, dtype=torch.int64)))

    crowd, labels = _scored(make, draw(make, 40)), make.uniform(40, high=3).long()
    yield Sample("crowd", (*crowd, 0.3))
    yield Sample("labels", (*crowd, 0.2, make.index(labels)))
    yield Sample("float labels", (*crowd, 0.2, make.coordinate(labels)), same_as="labels")
    yield Sample("wide labels", (*crowd, 0.2, make.index((labels - 1) << 40)), same_as="labels")
    yield Sample("several blocks", (*_scored(make, draw(make, 150, 80)), 0.15))
    yield Sample("close scores", (make.coordinate(crowd[0].cpu()), close_scores(make, 40), 0.3))
    yield Sample("over a thousand boxes", (*_scored(make, draw(make, 1100, 300)), 0.2), large=True)
    box = [3, 4, 10, 4, 0.5]
    yield known("ties", [box] * 3, [0.5] * 3, [0], 0.5)
    yield known("ties with labels", [box] * 3, [0.5] * 3, [0, 1], 0.5, make.index([1, 0, 1]))
    yield known("nothing is over 1", [box] * 2, [0.5, 0.6], [1, 0], 1.0)
    yield known("area past float16", [[0, 0, 300, 300, 1], [10, 10, 300, 300, 1]], [0.9, 0.8], [0], 0.5)
    yield known("IoU at the threshold", [[0, 0, 8, 8, 0], [0, 2, 8, 4, 0]], [0.9, 0.8], [0, 1], 0.5)
    yield known("chain", [[2 * n, 0, 9, 9, 0] for n in range(3)], [0.9, 0.8, 0.7], [0, 2], 0.5)
    spokes = [[30 * cos(n / 4), 30 * sin(n / 4), 40, 1, n / 4] for n in range(24)]
    yield known("only bounds overlap", spokes, [0.5] * 24, [*range(24)], 0.0)
    twins = [[10 * (n % 17), 0, 8, 8 - n // 17, 0] for n in range(34)]
    yield known("twins far apart in the list", twins, [0.5] * 34, [*range(17)], 0.8)
    lifeless = [[3, 4, 0, 0, 0], [3, 4, 6, 0, 0], *_polygons.NOT_FINITE]
    yield known(
        "no area or not finite", [*lifeless, box, box, *lifeless], [0.5] * 12, [*range(6), *range(7, 12)], 0.0
    )
    apart = [[20 * n, 0, 9, 9, 1] for n in range(5)]
    yield known("scores not finite", apart, [-0.0, -inf, nan, inf, 0.0], [2, 3, 0, 4, 1], 0.5)
    yield known("no boxes", torch.empty(0, 5), [], [], 0.5)


@sample_inputs("nms_rotated")
def rotated_samples(make: Make) -> Iterator[Sample]:
    yield from _samples(make, _polygons.rotated_boxes, torch.clone)
    yield Sample(
        "anticlockwise", (*_scored(make, _polygons.rotated_boxes(make, 40)), 0.2), {"clockwise": False}
    )


@sample_inputs("nms_quadri")
def quadri_samples(make: Make) -> Iterator[Sample]:
    return _samples(make, _polygons.quadrilaterals, _polygons.corners_of)


def _errors(make: Make, boxes: Tensor) -> Iterator[ErrorInput]:
    dets, scores = _scored(make, boxes)
    yield ErrorInput("columns", (dets[:, :4], scores, 0.5), ValueError, r"dets .*\(N, [58]\), got \(6, 4\)")
    yield ErrorInput("count", (dets, scores[:5], 0.5), ValueError, r"scores .*\(6,\), got \(5,\)")
    yield ErrorInput("labels", (dets, scores, 0.5, make.index([0])), ValueError, r"\(6,\), got \(1,\)")
    yield ErrorInput("NaN threshold", (dets, scores, nan), ValueError, "iou_threshold must be finite")


@error_inputs("nms_rotated")
def rotated_errors(make: Make) -> Iterator[ErrorInput]:
    return _errors(make, _polygons.rotated_boxes(make, 6))


@error_inputs("nms_quadri")
def quadri_errors(make: Make) -> Iterator[ErrorInput]:
    return _errors(make, _polygons.quadrilaterals(make, 6))
