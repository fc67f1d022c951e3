from collections.abc import Iterator
from math import nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


@sample_inputs("prroi_pool")
def samples(make: Make) -> Iterator[Sample]:
    # Finite differences move the batch index too, so it lies between whole numbers where they are taken.
    half = make.coordinate([0.5, 0, 0, 0, 0])
    features, rois = _rois.maps(make), make.coordinate(_rois.INSIDE) + half
    yield Sample("inside", (features, rois, (2, 4)))
    yield Sample("scaled", (features, rois * make.coordinate([1, 2, 2, 2, 2]), 2, 0.5))
    yield Sample("over the border", (features, make.coordinate(_rois.OVER_THE_BORDER) + half, 2))
    yield Sample("edges on pixels", (features, make.coordinate([[1.5, 1, -1, 5, 7]]), (4, 2)))
    yield Sample("degenerate", (features, make.coordinate(_rois.DEGENERATE), 2), smooth=False)
    yield Sample("not finite", (features, make.coordinate(_rois.NOT_FINITE), 2), smooth=False)
    yield Sample("huge", (features, make.coordinate(_rois.HUGE), 1), smooth=False)
    tiny = make.coordinate([[0, 3.3, 2.4, 3.3001, 2.40002], [1, 0, 0, 1e-30, 1e-30]])
    yield Sample("tiny", (features, tiny, 3), smooth=False)
    yield Sample("many channels", (_rois.maps(make, 150), rois[1:2], 2))
    whole, known = make.coordinate([[0.5, 0, 0, 3, 3]]), torch.tensor([[[[4.75, 6.25], [10.75, 12.25]]]])
    yield Sample("known", (_rois.counting_map(make), whole, 2), expected=known)
    yield Sample("no RoIs", (features, rois[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(features), make.coordinate(_rois.BAD_BATCH_INDEX), 2),
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    yield Sample("hundreds of RoIs", (*_rois.many(make), (3, 2)), large=True)


@error_inputs("prroi_pool")
def errors(make: Make) -> Iterator[ErrorInput]:
    features, rois = _rois.maps(make), make.coordinate(_rois.INSIDE)
    yield ErrorInput("features rank", (features[0], rois, 2), ValueError, r"features .* got \(3, 7, 9\)")
    yield ErrorInput("no index", (features, rois[:, 1:], 2), ValueError, r"rois .*\(K, 5\), got \(3, 4\)")
    yield ErrorInput("no bins", (features, rois, 0), ValueError, "output_size must be at least 1, got 0")
    yield ErrorInput("NaN scale", (features, rois, 2, nan), ValueError, "spatial_scale must be finite")
