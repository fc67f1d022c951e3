from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples.nms import close_scores, crowd


def _dets(make: Make, count: int) -> Tensor:
    boxes, scores = crowd(make, count)
    return torch.cat([boxes, scores[:, None]], dim=1)


@sample_inputs("nms_match")
def samples(make: Make) -> Iterator[Sample]:
    yield Sample("crowd", (_dets(make, 70), 0.3))
    yield Sample("one group", (_dets(make, 20), 0.0))
    boxes = make.coordinate(crowd(make, 40)[0].cpu())
    yield Sample("close scores", (torch.cat([boxes, close_scores(make, 40)[:, None]], dim=1), 0.3))
    yield Sample("over a thousand boxes", (_dets(make, 1100), 0.3), large=True)

    def known(name: str, dets: Any, threshold: float, groups: list[list[int]]) -> Sample:
        expected = [torch.tensor(group) for group in groups]
        return Sample(name, (make.coordinate(dets, make.dtype), threshold), expected=expected)

    yield known("ties", [[0, 0, 9, 9, 0.5]] * 3, 0.5, [[0, 1, 2]])
    yield known("IoU at the threshold", [[0, 0, 10, 5, 0.8], [0, 0, 10, 10, 0.9]], 0.5, [[1, 0]])
    yield known("chain", [[0, 0, 9, 9, 0.9], [2, 0, 11, 9, 0.5], [3, 0, 14, 9, 0.7]], 0.5, [[0, 1], [2]])
    diverged = [[nan, 0, 9, 9, 0.9], [0, 0, 9, 9, 0.8], [0, 0, inf, 9, 0.7], [0, 0, 9, 8, nan]]
    yield known("not finite", diverged, 0.5, [[3, 1], [0], [2]])
    yield known("not finite, no threshold", diverged, 0.0, [[3, 1], [0], [2]])
    yield known("no boxes", [], 0.5, [])


@error_inputs("nms_match")
def errors(make: Make) -> Iterator[ErrorInput]:
    dets = _dets(make, 6)
    yield ErrorInput("no scores", (dets[:, :4], 0.5), ValueError, r"dets .*\(N, 5\), got \(6, 4\)")
    yield ErrorInput("threshold", (dets, nan), ValueError, "iou_threshold must be finite")
