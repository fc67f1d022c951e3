from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples.nms import crowd


@sample_inputs("bbox_overlaps")
def samples(make: Make) -> Iterator[Sample]:
    first, second = crowd(make, 19, field=30)[0], crowd(make, 37, field=30)[0]
    for mode in ("iou", "iof"):
        yield Sample(mode, (first, second, mode))
        yield Sample(f"{mode}, offset", (second, first, mode, False, 1))
        yield Sample(f"{mode}, aligned", (first, second[:19], mode, True, 1))
    yield Sample("many columns", (first[:2], crowd(make, 2100)[0]))
    yield Sample("two dtypes", (first, make.coordinate(second.cpu(), torch.float32)))

    def known(name: str, a: Any, b: Any, expected: Any, *options: Any) -> Sample:
        boxes = make.coordinate(a, make.dtype), make.coordinate(b, make.dtype)
        return Sample(name, (*boxes, *options), expected=torch.as_tensor(expected))

    yield known("iof is of the first", [[0, 0, 4, 4]], [[0, 0, 2, 2], [0, 0, 8, 8]], [[0.25, 1]], "iof")
    yield known("area past float16", [[0, 0, 512, 512]], [[0, 0, 512, 256]], [[0.5]])
    flat = [[1, 1, 1, 1], [9, 9, 0, 0], [0, 0, 9, 9]]
    yield known("no area", flat, flat, [[0, 0, 0], [0, 0, 0], [0, 0, 1.0]])
    diverged = [[nan, 0, 9, 9], [0, 0, 9, 9], [0, 0, 9, inf]]
    yield known("not finite", diverged, diverged, [[nan] * 3, [nan, 1, nan], [nan] * 3], "iof")
    yield known("no first boxes", [], flat, torch.empty(0, 3))
    yield known("no second boxes", flat, torch.empty(0, 4), torch.empty(3, 0))
    yield known("no pairs", [], [], torch.empty(0), "iou", True)
    yield Sample("hundreds a side", (crowd(make, 270)[0], crowd(make, 530)[0]), large=True)


@error_inputs("bbox_overlaps")
def errors(make: Make) -> Iterator[ErrorInput]:
    boxes = crowd(make, 6)[0]
    yield ErrorInput("columns", (boxes[:, :3], boxes), ValueError, r"bboxes1 .*\(M, 4\), got \(6, 3\)")
    yield ErrorInput("rows", (boxes, boxes[:5], "iou", True), ValueError, r"bboxes2 .*\(6, 4\), got \(5, 4\)")
    yield ErrorInput("mode", (boxes, boxes, "giou"), ValueError, "mode must be one of 'iou', 'iof'")
    yield ErrorInput("offset", (boxes, boxes, "iou", False, 2), ValueError, "offset must be at most 1")
    yield ErrorInput("device", (boxes, torch.empty(6, 4, device="meta")), ValueError, "bboxes2 .*got meta")
