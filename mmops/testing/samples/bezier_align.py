from collections.abc import Iterator
from math import nan

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois


def _curves(make: Make, rois: list[list[float]] | Tensor, bend: float = 0.6) -> Tensor:
    """Put control points along the top and the bottom of each RoI, and move each by about `bend`."""
    index, x1, y1, x2, y2 = torch.as_tensor(rois).cpu().double().unbind(1)
    xs = [x1, (2 * x1 + x2) / 3, (x1 + 2 * x2) / 3, x2]
    points = [(x, y1) for x in xs] + [(x, y2) for x in xs[::-1]]
    moved = torch.stack([each for point in points for each in point], 1) + bend * make.normal(len(index), 16)
    return make.coordinate(torch.cat([index[:, None], moved], dim=1))


@sample_inputs("bezier_align")
def samples(make: Make) -> Iterator[Sample]:
    input, beziers = _rois.maps(make), _curves(make, _rois.INSIDE)
    yield Sample("inside", (input, beziers, (2, 3)))
    yield Sample("scaled, fixed ratio", (input, beziers * make.coordinate([1] + [2] * 16), 2, 0.5, 2))
    yield Sample("over the border", (input, _curves(make, _rois.OVER_THE_BORDER), (3, 2)))
    degenerate = _curves(make, _rois.DEGENERATE, 0)
    yield Sample("degenerate", (input, degenerate, 2))
    yield Sample("degenerate, unaligned", (input, degenerate, 2, 1.0, 2, False))
    yield Sample("not finite", (input, _curves(make, _rois.NOT_FINITE), 2), smooth=False)
    yield Sample("huge", (input, _curves(make, _rois.HUGE), 2))
    yield Sample("many channels", (_rois.maps(make, 150), beziers[1:2], 2))
    # The first bin reaches far outside the control points.
    large, wide = make.feature(make.normal(1, 18, 37, 50)), _curves(make, [[0, 22.3, 20.2, 45.4, 22.1]])
    yield Sample("one wide bin on a large map", (large, wide, 1))
    level, known = _curves(make, [[0, 1.5, 1.5, 3.5, 3.5]], 0), torch.tensor([[[[6.0, 7], [10, 11]]]])
    yield Sample("level curves", (_rois.counting_map(make), level, 2), expected=known)
    yield Sample("no curves", (input, beziers[:0], 2), expected=torch.empty(0, 3, 2, 2))
    yield Sample(
        "bad batch index",
        (torch.ones_like(input), _curves(make, [[image, 3, 2, 6, 5] for image in (1, 2, -1)], 0), 2),
        expected=_rois.ones_then_nan_rows(),
        host_raises="beziers row 1 has batch index 2",
    )
    maps, rois = _rois.many(make)
    yield Sample("hundreds of curves", (maps, _curves(make, rois), (3, 2)), large=True)


@error_inputs("bezier_align")
def errors(make: Make) -> Iterator[ErrorInput]:
    input, beziers = _rois.maps(make), _curves(make, _rois.INSIDE)
    yield ErrorInput("input rank", (input[0], beziers, 2), ValueError, r"\(N, C, H, W\), got \(3, 7, 9\)")
    yield ErrorInput(
        "no index", (input, beziers[:, 1:], 2), ValueError, r"beziers .*\(K, 17\), got \(3, 16\)"
    )
    yield ErrorInput("no bins", (input, beziers, 0), ValueError, "output_size must be at least 1, got 0")
    yield ErrorInput("NaN scale", (input, beziers, 2, nan), ValueError, "spatial_scale must be finite")
    yield ErrorInput("many samples", (input, beziers, 2, 1.0, 129), ValueError, "sampling_ratio .* 128")
