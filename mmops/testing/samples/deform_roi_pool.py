from collections.abc import Iterator
from math import inf, nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


@sample_inputs("deform_roi_pool")
def samples(make: Make) -> Iterator[Sample]:
    input, rois = _rois.maps(make), make.coordinate(_rois.INSIDE)
    offset = make.coordinate(make.normal(3, 2, 2, 3))
    square = make.coordinate(make.normal(3, 2, 2, 2))
    yield Sample("offset", (input, rois, offset, (2, 3)))
    yield Sample("no offset", (input, rois[:2], None, 2))
    empties = {
        "no elements": offset.new_zeros(0),
        "no rows": offset.new_empty(0, 2, 7, 7),
        "a slice": offset[:0],
    }
    for name, empty in empties.items():
        yield Sample(f"empty offset: {name}", (input, rois[:2], empty, 2), same_as="no offset")
    yield Sample(
        "scaled, fixed ratio", (input, rois * make.coordinate([1, 2, 2, 2, 2]), square, 2, 0.5, 2, 0.3)
    )
    yield Sample("over the border", (input, make.coordinate(_rois.OVER_THE_BORDER), square, 2, 1.0, 0, 0.2))
    yield Sample("degenerate", (input, make.coordinate(_rois.DEGENERATE), square, 2))
    yield Sample("degenerate, fixed ratio", (input, make.coordinate(_rois.DEGENERATE), square, 2, 1.0, 2))
    yield Sample("many channels", (_rois.maps(make, 150), rois[1:2], square[:1], 2))
    large, far = make.feature(make.normal(2, 18, 37, 50)), make.coordinate([[[[7.3]], [[-6.1]]]])
    yield Sample(
        "moved far on a large map",
        (large, make.coordinate([[1, 20.3, 20.2, 22.4, 22.1]]), far, 1, 1.0, 0, 1.0),
    )
    one_bin = make.coordinate(make.normal(4, 2, 1, 1))
    yield Sample("RoIs not finite", (input, make.coordinate(_rois.NOT_FINITE), one_bin, 1), smooth=False)
    yield Sample("huge RoIs", (input, make.coordinate(_rois.HUGE), one_bin, 1), smooth=False)
    diverged = make.coordinate([[[[nan, 0.3], [1e30, 0.1]], [[0.2, -inf], [0.4, -0.5]]]])
    yield Sample("offsets not finite", (input, rois[:1], diverged, 2), smooth=False)
    zeros = torch.zeros_like(square[:1])
    on_pixels = make.coordinate([[0, 0, 0, 4, 4]])
    yield Sample("zero offset, samples on pixels", (input, on_pixels, zeros, 2), smooth=False)
    narrow = (
        make.coordinate(_rois.INSIDE[:1], torch.float32),
        make.coordinate(make.normal(1, 2, 2, 2), torch.float32),
    )
    yield Sample("float32 coordinates", (input, *narrow, 2))
    yield Sample("float32 RoIs alone", (input, narrow[0], square[:1], 2), smooth=False)
    known = torch.tensor([[[[2.5625, 4], [8.3125, 9.75]]]])
    yield Sample(
        "known", (_rois.counting_map(make), make.coordinate([[0, 0, 0, 3, 3]]), None, 2), expected=known
    )
    yield Sample("no RoIs", (input, rois[:0], square[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no images", (input[:0], rois[:0], None, 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(input), make.coordinate(_rois.BAD_BATCH_INDEX), torch.zeros_like(square), 2),
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    moves = make.coordinate(make.normal(310, 2, 3, 2))
    yield Sample("hundreds of RoIs", (*_rois.many(make), moves, (3, 2)), large=True)
    for name, crowded, many in _rois.crowded(make):
        yield Sample(name, (crowded, many, moves[: len(many)], (3, 2)), large=True)


@error_inputs("deform_roi_pool")
def errors(make: Make) -> Iterator[ErrorInput]:
    yield from _rois.pooling_errors(make, lambda input, rois, size: (input, rois, None, size))
    input, rois = _rois.maps(make), make.coordinate(torch.zeros(8, 5))
    offset = make.coordinate(torch.zeros(8, 2, 7, 7))
    shapes = r"offset must have shape \(8, 2, 7, 7\), got \(8, 2, 7\)"
    yield ErrorInput("offset shape", (input, rois, offset[..., 0], 7), ValueError, shapes)
    yield ErrorInput("offset dtype", (input, rois, offset.long(), 7), TypeError, "offset .*got torch.int64")
    yield ErrorInput("many samples", (input, rois, offset, 7, 1.0, 129), ValueError, "sampling_ratio .* 128")
    yield ErrorInput("gamma", (input, rois, offset, 7, 1.0, 0, inf), ValueError, "gamma must be finite")
