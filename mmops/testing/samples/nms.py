from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def crowd(make: Make, count: int, field: float = 60) -> tuple[Tensor, Tensor]:
    """Boxes that overlap a lot, and scores with ties, in the dtype under test."""
    corners = make.uniform(count, 2, low=-field / 2, high=field / 2)
    boxes = torch.cat([corners, corners + make.uniform(count, 2, low=4, high=30)], dim=1)
    scores = (make.uniform(count) * 64).round() / 64
    return make.coordinate(boxes, make.dtype), make.coordinate(scores, make.dtype)


def close_scores(make: Make, count: int) -> Tensor:
    """Different scores in no order, so close that half floats would make them all equal."""
    return make.coordinate(0.75 + make.uniform(count).argsort() * 2.0**-24)


def _with_a_stray(make: Make, count: int) -> tuple[Tensor, Tensor]:
    """One box lies so far off that a grid over all has the others in one cell."""
    boxes, scores = crowd(make, count, field=600)
    boxes[0] += 3e4
    return boxes, scores


def _known(make: Make, name: str, boxes: Any, scores: Any, kept: list[int], *rest: Any) -> Sample:
    boxes, scores = make.coordinate(boxes, make.dtype), make.coordinate(scores, make.dtype)
    dets = torch.cat([boxes.cpu(), scores.cpu()[:, None]], dim=1)[kept]
    return Sample(name, (boxes, scores, *rest), expected=(dets, torch.tensor(kept, dtype=torch.int64)))


@sample_inputs("nms")
def nms_samples(make: Make) -> Iterator[Sample]:
    boxes, scores = crowd(make, 40, field=30)
    yield Sample("crowd", (boxes, scores, 0.4))
    yield Sample("offset", (boxes, scores, 0.3), {"offset": 1})
    yield Sample("filtered", (boxes, scores, 0.6), {"score_threshold": 0.5, "max_num": 7})
    yield Sample("all filtered", (boxes, scores, 0.6), {"score_threshold": 2.0})
    yield Sample("negative scores", (boxes, scores - 0.5, 0.0))
    yield Sample("several blocks", (*crowd(make, 200), 0.25))
    yield Sample("close scores", (make.coordinate(boxes.cpu()), close_scores(make, 40), 0.4))
    yield Sample("thousands of boxes", (*crowd(make, 2300, field=300), 0.3), large=True)
    yield Sample("a stray box", (*_with_a_stray(make, 3000), 0.3), large=True)
    many, their_scores = crowd(make, 500, field=100)
    yield Sample("hundreds, under a pixel wide", (many / 32, their_scores, 0.5), {"offset": 1}, large=True)
    specks = [[2 * n, 20, 2 * n + 1, 21] for n in range(100)]
    far_apart = [[0, 0, 200, 9], [0, 0, 20, 9], *specks], [0.9, 0.8, *[0.5] * 100], [0, *range(2, 102)]
    yield _known(make, "a long box over a short one", *far_apart, 0.05)
    yield _known(make, "ties", [[0, 0, 10, 10]] * 3, [0.5] * 3, [0], 0.5)
    yield _known(make, "area past float16", [[0, 0, 300, 300], [10, 10, 310, 310]], [0.9, 0.8], [0], 0.5)
    yield _known(make, "IoU at the threshold", [[0, 0, 10, 10], [0, 0, 10, 5]], [0.9, 0.8], [0, 1], 0.5)
    yield _known(make, "chain", [[0, 0, 9, 9], [2, 0, 11, 9], [4, 0, 13, 9]], [0.9, 0.8, 0.7], [0, 2], 0.5)
    flat = [[1, 1, 1, 1], [1, 1, 1, 1], [9, 9, 0, 0], [0, 0, 9, 9]]
    yield _known(make, "no area", flat, [0.9, 0.8, 0.7, 0.6], [0, 1, 2, 3], 0.0)
    diverged = [
        [nan, 0, 9, 9],
        [0, 0, inf, 9],
        [0, 0, 9, 9],
        [-1e30, -1e30, 1e30, 1e30],
        [0, 0, 9, 8],
        [0, 0, 9, nan],
    ]
    yield _known(make, "not finite", diverged, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], [0, 1, 2, 3, 5], 0.5)
    apart = [[10 * n, 0, 10 * n + 9, 9] for n in range(5)]
    yield _known(make, "scores not finite", apart, [-0.0, -inf, nan, inf, 0.0], [2, 3, 0, 4, 1], 0.5)
    yield _known(make, "no boxes", torch.empty(0, 4), [], [], 0.5)


@sample_inputs("batched_nms")
def batched_nms_samples(make: Make) -> Iterator[Sample]:
    boxes, scores = crowd(make, 90, field=30)
    labels = make.uniform(90, high=3).long()
    config = {"type": "nms", "iou_threshold": 0.4}
    yield Sample("crowd", (boxes, scores, make.index(labels), config))
    options = {"iou_threshold": 0.5, "offset": 1, "score_threshold": 0.25, "max_num": 11, "split_thr": 5}
    yield Sample("options", (boxes, scores, make.index(labels), options))
    yield Sample("int32 labels", (boxes, scores, make.index(labels, torch.int32), config), same_as="crowd")
    yield Sample("float labels", (boxes, scores, make.coordinate(labels), config), same_as="crowd")
    yield Sample("wide labels", (boxes, scores, make.index((labels - 1) << 40), config), same_as="crowd")
    yield Sample(
        "close scores", (make.coordinate(boxes.cpu()), close_scores(make, 90), make.index(labels), config)
    )
    several = make.index(make.uniform(420, high=5))
    hundreds = crowd(make, 420)
    yield Sample("hundreds of boxes", (*hundreds, several, config), large=True)
    yield Sample(
        "hundreds, signed labels", (*hundreds, several - 2, config), large=True, same_as="hundreds of boxes"
    )
    uneven = make.index(make.uniform(2100, high=1.7) ** 6)
    yield Sample("thousands of boxes", (*crowd(make, 2100, field=120), uneven, config), large=True)
    mostly_one = make.index(make.uniform(3200, high=1.05))
    yield Sample("a stray box", (*_with_a_stray(make, 3200), mostly_one, config), large=True)
    negative = [[-10, -10, 10, 10], [-21, -21, -1, -1]]
    yield _known(
        make, "negative corners", negative, [0.8, 0.9], [1, 0], make.index([0, 1]), {"iou_threshold": 0.01}
    )
    yield _known(make, "ties", [[0, 0, 9, 9]] * 3, [0.5] * 3, [0, 1], make.index([1, 0, 1]), config)
    yield _known(make, "no boxes", torch.empty(0, 4), [], [], make.index([]), config)


@error_inputs("nms")
def nms_errors(make: Make) -> Iterator[ErrorInput]:
    boxes, scores = crowd(make, 6)
    yield ErrorInput("columns", (boxes[:, :3], scores, 0.5), ValueError, r"boxes .*\(N, 4\), got \(6, 3\)")
    yield ErrorInput("count", (boxes, scores[:5], 0.5), ValueError, r"scores .*\(6,\), got \(5,\)")
    yield ErrorInput("dtype", (boxes.long(), scores, 0.5), TypeError, "boxes .*got torch.int64")
    yield ErrorInput("device", (boxes, torch.empty(6, device="meta"), 0.5), ValueError, "scores .*got meta")
    yield ErrorInput("NaN threshold", (boxes, scores, nan), ValueError, "iou_threshold must be finite")
    yield ErrorInput(
        "negative threshold", (boxes, scores, -0.1), ValueError, "iou_threshold must be at least 0"
    )
    yield ErrorInput("offset", (boxes, scores, 0.5, 2), ValueError, "offset must be at most 1, got 2")


@error_inputs("batched_nms")
def batched_nms_errors(make: Make) -> Iterator[ErrorInput]:
    call = (*crowd(make, 6), make.index([0] * 6))
    config = {"iou_threshold": 0.5}
    yield ErrorInput("labels", (*call[:2], call[2][:5], config), ValueError, r"idxs .*\(6,\), got \(5,\)")
    yield ErrorInput(
        "type", (*call, {**config, "type": "exit()"}), ValueError, r"one of .*'nms'.*got 'exit\(\)'"
    )
    yield ErrorInput(
        "misspelt key", (*call, {"iou_treshold": 0.5}), ValueError, "iou_threshold.*got iou_treshold"
    )
    yield ErrorInput("not a dict", (*call, 0.5), TypeError, "nms_cfg must be a dict or None, got float")
