from collections.abc import Iterator

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


def _boxes(make: Make, rois: list[list[float]]) -> Tensor:
    """Give two images the same boxes, in opposite orders."""
    return make.coordinate([[row[1:] for row in rows] for rows in (rois, rois[::-1])])


@sample_inputs("border_align")
def samples(make: Make) -> Iterator[Sample]:
    input, boxes = _rois.maps(make, 12), _boxes(make, _rois.INSIDE)
    yield Sample("inside", (input, boxes, 4))
    yield Sample("corners alone", (input, boxes, 1))
    yield Sample("over the border", (input, _boxes(make, _rois.OVER_THE_BORDER), 3))
    yield Sample("degenerate", (input, _boxes(make, _rois.DEGENERATE), 2))
    yield Sample("not finite", (input, _boxes(make, _rois.NOT_FINITE), 2), smooth=False)
    yield Sample("huge", (input, _boxes(make, _rois.HUGE), 2))
    yield Sample("many channels", (make.feature(make.normal(1, 4 * 150, 4, 5)), boxes[:1, 1:2], 2))
    whole = make.coordinate([[[0, 0, 3, 3]]])
    yield Sample("ties", (make.feature(torch.ones(1, 4, 4, 4)), whole, 3), smooth=False)
    counting = _rois.counting_map(make).repeat(1, 4, 1, 1)
    yield Sample("known", (counting, whole, 3), expected=torch.tensor([[[[4.0, 13, 16, 16]]]]))
    # In float32, 0.8 and 3 even steps to 4 come to more than 4, which is off the map.
    to_the_edge = make.coordinate([[[0.8, 0.8, 4, 4]]])
    yield Sample("ends on the edge", (-counting, to_the_edge, 3), smooth=False)
    yield Sample("no boxes", (input, boxes[:, :0], 2), expected=torch.empty(2, 3, 0, 4))
    yield Sample("no images", (input[:0], boxes[:0], 2), expected=torch.empty(0, 3, 3, 4))
    maps, rois = make.feature(make.normal(2, 4 * 19, 29, 33)), _rois.many(make)[1]
    yield Sample("hundreds of boxes", (maps, rois[:, 1:].reshape(2, -1, 4), 3), large=True)


@error_inputs("border_align")
def errors(make: Make) -> Iterator[ErrorInput]:
    input, boxes = _rois.maps(make, 8), _boxes(make, _rois.INSIDE)
    yield ErrorInput("channels", (input[:, :6], boxes, 2), ValueError, "multiple of 4 channels.* got 6")
    yield ErrorInput("boxes rank", (input, boxes[0], 2), ValueError, r"boxes .*\(2, K, 4\), got \(3, 4\)")
    yield ErrorInput("few images", (input, boxes[:1], 2), ValueError, r"\(2, K, 4\), got \(1, 3, 4\)")
    yield ErrorInput("no steps", (input, boxes, 0), ValueError, "pool_size must be at least 1, got 0")
    yield ErrorInput("many steps", (input, boxes, 10**9), ValueError, "pool_size must be at most 1024")
