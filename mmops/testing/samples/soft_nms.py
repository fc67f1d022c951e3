from collections.abc import Iterator
from math import exp, inf, nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples.nms import close_scores, crowd


@sample_inputs("soft_nms")
def samples(make: Make) -> Iterator[Sample]:
    boxes, scores = crowd(make, 40, field=30)
    for method in ("linear", "naive", "gaussian"):
        yield Sample(method, (boxes, scores), {"method": method})
        yield Sample(f"{method}, options", (boxes, scores, 0.2, 0.3, 0.1, method, 1))
    yield Sample("nothing dropped", (boxes, scores), {"method": "naive", "min_score": 0})
    yield Sample("many rounds", crowd(make, 150))
    yield Sample("close scores", (make.coordinate(boxes.cpu()), close_scores(make, 40)), {"method": "naive"})
    yield Sample("over a thousand boxes", crowd(make, 1100, field=150), {"min_score": 0.4}, large=True)

    def known(name: str, boxes: Any, scores: Any, kept: dict[int, float], **options: Any) -> Sample:
        boxes, scores = make.coordinate(boxes, make.dtype), make.coordinate(scores, make.dtype)
        indices = torch.tensor(list(kept), dtype=torch.int64)
        dets = torch.cat([boxes.cpu().double()[indices], torch.tensor(list(kept.values()))[:, None]], dim=1)
        return Sample(name, (boxes, scores), options, expected=(dets, indices))

    halves = [[0, 0, 10, 10], [0, 0, 10, 5]]
    yield known("half covered", halves, [0.9, 0.8], {0: 0.9, 1: 0.4})
    yield known("IoU at the threshold", halves, [0.9, 0.8], {0: 0.9}, iou_threshold=0.5, method="naive")
    yield known(
        "gaussian has no threshold",
        halves,
        [1, 1],
        {0: 1, 1: exp(-0.5)},
        iou_threshold=0.9,
        method="gaussian",
    )
    yield known("at min_score", halves, [1, 0.5], {0: 1, 1: 0.25}, min_score=0.25)
    yield known("all below min_score", halves, [-0.5, 0.25], {1: 0.25}, min_score=0.5)
    yield known("ties", [[0, 0, 9, 9]] * 3, [0.5] * 3, {0: 0.5})
    yield known("area past float16", [[0, 0, 512, 512], [0, 0, 512, 256]], [1, 0.5], {0: 1, 1: 0.25})
    odd = [[nan, 0, 9, 9], [0, 0, inf, 9], [1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 9, 9]]
    for method in ("linear", "gaussian"):
        yield known(f"{method}, no overlap", odd, [1] * 5, dict.fromkeys(range(5), 1.0), method=method)
    pairs = [*halves, *halves]
    yield known("scores not finite", pairs, [nan, 0.5, inf, -inf], {0: nan, 1: 0.25})
    yield known("no boxes", torch.empty(0, 4), [], {})


@error_inputs("soft_nms")
def errors(make: Make) -> Iterator[ErrorInput]:
    call = boxes, scores = crowd(make, 6)
    yield ErrorInput("count", (boxes, scores[:5]), ValueError, r"scores .*\(6,\), got \(5,\)")
    yield ErrorInput("method", call, ValueError, "method must be one of .*got 'hard'", {"method": "hard"})
    yield ErrorInput("sigma", call, ValueError, "sigma must be positive", {"method": "gaussian", "sigma": 0})
    yield ErrorInput("min_score", call, ValueError, "min_score must be at least 0", {"min_score": -1})
    yield ErrorInput("offset", call, ValueError, "offset must be at most 1", {"offset": 2})
