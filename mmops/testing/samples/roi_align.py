from collections.abc import Iterator

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


@sample_inputs("roi_align")
def samples(make: Make) -> Iterator[Sample]:
    input, rois = _rois.maps(make), make.coordinate(_rois.INSIDE)
    for mode in ("avg", "max"):
        yield Sample(f"{mode}", (input, rois, (2, 3)), {"pool_mode": mode})
    for mode in ("avg", "max"):
        yield Sample(
            f"{mode} unaligned, scaled",
            (input, rois * make.coordinate([1, 2, 2, 2, 2]), 2, 0.5, 2, mode, False),
        )
        yield Sample(
            f"{mode} over the border", (input, make.coordinate(_rois.OVER_THE_BORDER), 2, 1.0, 0, mode)
        )
        yield Sample(f"{mode} degenerate", (input, make.coordinate(_rois.DEGENERATE), 2, 1.0, 0, mode))
        yield Sample(
            f"{mode} not finite",
            (input, make.coordinate(_rois.NOT_FINITE), 1, 1.0, 0, mode, False),
            smooth=False,
        )
        yield Sample(f"{mode} many channels", (_rois.maps(make, 150), rois[1:2], 2, 1.0, 0, mode))
    large, far_apart = (
        make.feature(make.normal(2, 18, 37, 50)),
        [[1, 41.3, 30.2, 51.4, 36.1], [0, -1.2, 0.4, 3.3, 2.9]],
    )
    yield Sample("little of a large map", (large, make.coordinate(far_apart), 1))
    degenerate = make.coordinate(_rois.DEGENERATE)
    yield Sample("degenerate, fixed ratio", (input, degenerate, 2, 1.0, 2))
    yield Sample("degenerate, unaligned", (input, degenerate, 1, 1.0, 0, "avg", False))
    yield Sample("huge", (input, make.coordinate(_rois.HUGE), 1))
    yield Sample("huge, fixed ratio", (input, make.coordinate(_rois.HUGE), 1, 1.0, 2))
    yield Sample("max of a large RoI", (input, make.coordinate(_rois.HUGE[3:]), 1, 1.0, 0, "max"))
    flat = make.feature(torch.zeros(2, 3, 7, 9))
    yield Sample("max takes the first of ties", (flat, rois[:1], 2, 1.0, 2, "max"), smooth=False)
    yield Sample(
        "one pixel", (make.feature(make.normal(1, 2, 1, 1)), make.coordinate([[0, -0.2, 0.1, 1.7, 1.2]]), 2)
    )
    yield Sample("float32 RoIs", (input, make.coordinate(_rois.INSIDE[:2], torch.float32), 1))
    yield Sample("half RoIs", (input, make.coordinate(_rois.INSIDE[:2], torch.float16), 1))
    known = torch.tensor([[[[2.5625, 4], [8.3125, 9.75]]]])
    yield Sample("known", (_rois.counting_map(make), make.coordinate([[0, 0, 0, 3, 3]]), 2), expected=known)
    yield Sample("no RoIs", (input, rois[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no images", (input[:0], rois[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no channels", (input[:, :0], rois, 2), expected=torch.empty(3, 0, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(input), make.coordinate(_rois.BAD_BATCH_INDEX), 2),
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    yield Sample("hundreds of RoIs", (*_rois.many(make), (3, 2)), large=True)
    for name, crowded, many in _rois.crowded(make):
        yield Sample(name, (crowded, many, (2, 3)), large=True)


@error_inputs("roi_align")
def errors(make: Make) -> Iterator[ErrorInput]:
    yield from _rois.pooling_errors(make, lambda *args: args)
    call = (_rois.maps(make), make.coordinate(_rois.INSIDE), 2, 1.0)
    yield ErrorInput("many samples", (*call, 10**6), ValueError, "sampling_ratio must be at most 128")
    yield ErrorInput(
        "mode", (*call, 0, "mean"), ValueError, "pool_mode must be one of 'avg', 'max', got 'mean'"
    )
    yield ErrorInput("aligned", (*call, 0, "avg", "no"), TypeError, "aligned must be True or False")
