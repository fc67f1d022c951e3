from collections.abc import Iterator
from math import inf, nan, pi

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def _maps_and_boxes(make: Make, images: int, channels: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The boxes are at 8 times the maps' scale, and some reach past their borders."""
    low, high = torch.tensor([-12, -12, 0, 0, -4]), torch.tensor([8 * height + 4, 8 * width + 4, 30, 20, 4])
    boxes = low + make.uniform(images, height, width, 5) * (high - low)
    return make.feature(make.normal(images, channels, height, width)), make.coordinate(boxes)


@sample_inputs("rotated_feature_align")
def samples(make: Make) -> Iterator[Sample]:
    features, boxes = _maps_and_boxes(make, 2, 3, 4, 5)
    yield Sample("corners", (features, boxes, 1 / 8, 5))
    yield Sample("centres", (features, boxes))
    yield Sample("flat boxes", (features, boxes.view(-1, 5)), same_as="centres")
    yield Sample("flat boxes of each image", (features, boxes.view(2, -1, 5)), same_as="centres")
    yield Sample("many channels", (*_maps_and_boxes(make, 1, 150, 2, 3), 0.1, 5))
    spoiled = boxes.clone()
    spoiled[0, 0, 0, 0], spoiled[0, 1, 2, 1], spoiled[1, 1, 1, 2], spoiled[1, 3, 4, 4] = nan, -inf, inf, nan
    spoiled[1, 2, 0, 3] = 1e30
    for points in (1, 5):
        yield Sample(f"not finite, {points} points", (features, spoiled, 1 / 8, points), smooth=False)
    # Every point lies on the first pixel, whose gradient is the largest sum there can be.
    yield Sample("boxes of zeros", (features[:1], torch.zeros_like(boxes[:1]), 1.0, 5))
    ramp = make.feature(torch.arange(6).view(1, 1, 2, 3))
    turned = make.coordinate([[0.5, 1, 1, 2, pi / 2]] * 6)
    yield Sample("known", (ramp, turned, 1.0, 5), expected=torch.arange(6).view(1, 1, 2, 3) + 12.5)
    yield Sample("no images", (features[:0], boxes[:0].view(0, 5)), expected=torch.empty(0, 3, 4, 5))
    yield Sample("thousands of pixels", (*_maps_and_boxes(make, 2, 19, 23, 29), 1 / 8, 5), large=True)


@error_inputs("rotated_feature_align")
def errors(make: Make) -> Iterator[ErrorInput]:
    features, boxes = _maps_and_boxes(make, 2, 3, 4, 5)
    yield ErrorInput("features rank", (features[0], boxes), ValueError, r"\(N, C, H, W\), got \(3, 4, 5\)")
    yield ErrorInput("few boxes", (features, boxes[:1]), ValueError, r"\(2, 4, 5, 5\), got \(1, 4, 5, 5\)")
    yield ErrorInput("few flat boxes", (features, boxes[0, 0]), ValueError, r"\(40, 5\), got \(5, 5\)")
    yield ErrorInput("boxes type", (features, [0.0] * 5), TypeError, "best_rbboxes must be a tensor")
    yield ErrorInput("NaN scale", (features, boxes, nan), ValueError, "spatial_scale must be finite")
    yield ErrorInput("points", (features, boxes, 1.0, 4), ValueError, "points must be 1 or 5, got 4")
