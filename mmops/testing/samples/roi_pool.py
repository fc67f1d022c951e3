from collections.abc import Iterator
from math import inf

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


@sample_inputs("roi_pool")
def samples(make: Make) -> Iterator[Sample]:
    input, rois = _rois.maps(make), make.coordinate(_rois.INSIDE)
    yield Sample("inside", (input, rois, (2, 3)))
    yield Sample("scaled", (input, rois * make.coordinate([1, 2, 2, 2, 2]), 2, 0.5))
    yield Sample("over the border", (input, make.coordinate(_rois.OVER_THE_BORDER), 2))
    yield Sample("degenerate", (input, make.coordinate(_rois.DEGENERATE), 2))
    yield Sample("not finite", (input, make.coordinate(_rois.NOT_FINITE), 1), smooth=False)
    yield Sample("huge", (input, make.coordinate(_rois.HUGE[::3]), 1))
    yield Sample("many channels", (_rois.maps(make, 150), rois[1:2], 2))
    yield Sample("first of ties", (torch.zeros_like(input), rois[1:2], 2), smooth=False)
    yield Sample("minus infinity", (torch.full_like(input, -inf), rois[1:2], 1), smooth=False)
    yield Sample("float32 RoIs", (input, make.coordinate(_rois.INSIDE[1:2], torch.float32), 1))
    ramp = make.feature((10 * torch.arange(45)[:, None] + torch.arange(80))[None, None])
    rounded = torch.tensor([11.0, 11, 12]).expand(1, 1, 3, 3)
    yield Sample("rounding", (ramp, make.coordinate([[0, 11, 19, 40, 31]]), 3, 1 / 16), expected=rounded)
    yield Sample("no RoIs", (input, rois[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(input), make.coordinate(_rois.BAD_BATCH_INDEX), 2),
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    yield Sample("hundreds of RoIs", (*_rois.many(make), (3, 2)), large=True)


@error_inputs("roi_pool")
def errors(make: Make) -> Iterator[ErrorInput]:
    yield from _rois.pooling_errors(make, lambda *args: args)
