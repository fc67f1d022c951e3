from collections.abc import Iterator
from math import nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


@sample_inputs("rounded_roi_pool")
def samples(make: Make) -> Iterator[Sample]:
    input, rois = _rois.maps(make), make.coordinate(_rois.INSIDE)
    yield Sample("inside", (input, rois, (2, 3)))
    yield Sample("halves", (input, make.coordinate([[1, -1, 1, 5, 9], [0, -3, -5, 13, 3]]), 2, 0.5))
    yield Sample("over the border", (input, make.coordinate(_rois.OVER_THE_BORDER), 2))
    yield Sample("degenerate", (input, make.coordinate(_rois.DEGENERATE), 2))
    yield Sample("not finite", (input, make.coordinate(_rois.NOT_FINITE), 2), smooth=False)
    yield Sample("huge", (input, make.coordinate(_rois.HUGE), 2))
    yield Sample("many channels and bins", (_rois.maps(make, 37), rois[1:2], 9))
    tied = make.feature([[[[nan, 2, 2], [2, 1, nan]]]])
    known = torch.tensor([[[[2.0]]]]), torch.tensor([[[[1]]]])
    yield Sample("ties and NaN", (tied, make.coordinate([[0, 0, 0, 2, 1]]), 1), expected=known, smooth=False)
    yield Sample("no RoIs", (input, rois[:0], 2), expected=(torch.empty(0, 3, 2, 2),) * 2)
    yield Sample("hundreds of RoIs", (*_rois.many(make), (3, 2)), large=True)


@error_inputs("rounded_roi_pool")
def errors(make: Make) -> Iterator[ErrorInput]:
    yield from _rois.pooling_errors(make, lambda *args: args)
    vast = _rois.maps(make)[:, :, :1, :1].expand(-1, -1, 5000, 5000)
    yield ErrorInput(
        "vast maps", (vast, make.coordinate(_rois.INSIDE), 2), ValueError, "at most 16777216 pixels"
    )
