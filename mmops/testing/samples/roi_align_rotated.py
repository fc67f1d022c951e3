from collections.abc import Iterator
from math import inf, nan, pi

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois

# For two 7x9 maps.
_INSIDE = [[1, 4.4, 3.6, 5.3, 3.1, 0.4], [0, 3.2, 2.7, 2.1, 1.7, -2.3], [1, 5.1, 3.3, 2.6, 4.7, 7.9]]
_OVER_THE_BORDER = [[0, -0.3, 0.2, 5.7, 4.3, 0.7], [1, 8.6, 6.9, 6.7, 3.2, -1.1], [0, 22, 21, 4, 3, 0.3]]
_DEGENERATE = [[0, 3.2, 2.1, 0, 0, 0.5], [1, 4.1, 3.2, -4.8, -3.6, 1.0], [1, 2.2, 3.3, 0.2, 4.3, -0.2]]
_NOT_FINITE = [[0, nan, 1, 4, 4, 0], _INSIDE[1], [1, 3, 3, -inf, 4, 0], [0, 3, 3, 4, 4, inf]]
_HUGE = [[0, 4, 3, 1e30, 1e30, 0.3], _INSIDE[1], [1, 1e30, 3, 4, 2, 1], [1, -20.3, 31.2, 300.4, 170.1, 0.6]]


@sample_inputs("roi_align_rotated")
def samples(make: Make) -> Iterator[Sample]:
    input, rois = _rois.maps(make), make.coordinate(_INSIDE)
    yield Sample("inside", (input, rois, (2, 3), 1.0))
    doubled = rois * make.coordinate([1, 2, 2, 2, 2, 1])
    yield Sample("clockwise, unaligned, scaled", (input, doubled, 2, 0.5, 2, False, True))
    yield Sample("over the border", (input, make.coordinate(_OVER_THE_BORDER), 2, 1.0))
    degenerate = make.coordinate(_DEGENERATE)
    yield Sample("degenerate", (input, degenerate, 2, 1.0))
    yield Sample("degenerate, fixed ratio", (input, degenerate, 2, 1.0, 2))
    yield Sample("degenerate, unaligned", (input, degenerate, 1, 1.0, 0, False))
    yield Sample("not finite", (input, make.coordinate(_NOT_FINITE), 1, 1.0, 0, False), smooth=False)
    yield Sample("many channels", (_rois.maps(make, 150), rois[1:2], 2, 1.0))
    yield Sample("huge", (input, make.coordinate(_HUGE), 1, 1.0))
    yield Sample("huge, fixed ratio", (input, make.coordinate(_HUGE), 1, 1.0, 2))
    pixel = make.feature(make.normal(1, 2, 1, 1))
    yield Sample("one pixel", (pixel, make.coordinate([[0, 0.7, 0.6, 1.9, 1.1, 0.5]]), 2, 1.0))
    yield Sample("float32 RoIs", (input, make.coordinate(_INSIDE[:2], torch.float32), 1, 1.0))
    yield Sample("half RoIs", (input, make.coordinate(_INSIDE[:2], torch.float16), 1, 1.0))
    counting, quarter_turn = _rois.counting_map(make), make.coordinate([[0, 1.5, 1.5, 3, 3, pi / 2]])
    upright = torch.tensor([[[[2.5625, 4], [8.3125, 9.75]]]])
    for clockwise, turns in ((True, 1), (False, -1)):
        yield Sample(
            f"quarter turn, clockwise={clockwise}",
            (counting, quarter_turn, 2, 1.0),
            {"clockwise": clockwise},
            expected=upright.rot90(turns, (2, 3)),
        )
    yield Sample("no RoIs", (input, rois[:0], 2, 1.0), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no images", (input[:0], rois[:0], 2, 1.0), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no channels", (input[:, :0], rois, 2, 1.0), expected=torch.empty(3, 0, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(input), make.coordinate([[image, 4, 3, 3, 2, 0.5] for image in (1, 2, -1)]), 2, 1.0),
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    maps, low, high = (
        _rois.many(make)[0],
        torch.tensor([0, 0, 0, 1, 1, -4]),
        torch.tensor([3, 33, 29, 9, 9, 4]),
    )
    drawn = low + make.uniform(310, 6) * (high - low)
    drawn[:, 0].floor_()
    yield Sample("hundreds of RoIs", (maps, make.coordinate(drawn), (3, 2), 1.0), large=True)


@error_inputs("roi_align_rotated")
def errors(make: Make) -> Iterator[ErrorInput]:
    input, rois = _rois.maps(make), make.coordinate(_INSIDE)
    yield ErrorInput("input rank", (input[0], rois, 2, 1.0), ValueError, r"\(N, C, H, W\), got \(3, 7, 9\)")
    yield ErrorInput("no angle", (input, rois[:, :5], 2, 1.0), ValueError, r"rois .*\(K, 6\), got \(3, 5\)")
    yield ErrorInput("no bins", (input, rois, 0, 1.0), ValueError, "output_size must be at least 1, got 0")
    yield ErrorInput("NaN scale", (input, rois, 2, nan), ValueError, "spatial_scale must be finite")
    yield ErrorInput(
        "many samples", (input, rois, 2, 1.0, 10**6), ValueError, "sampling_ratio .* at most 128"
    )
    yield ErrorInput(
        "clockwise", (input, rois, 2, 1.0, 0, True, "no"), TypeError, "clockwise must be True or"
    )
