from collections.abc import Iterator

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _boxes3d
from mmops.testing.samples._boxes3d import BOXES_THAT_HOLD_NOTHING, ON_FACES, POINTS_NOT_FINITE, UPRIGHT


@sample_inputs("roipoint_pool3d")
def samples(make: Make) -> Iterator[Sample]:
    points, boxes = _boxes3d.scene(make, 2, 60, 3)
    features = make.feature(make.normal(2, 60, 5))
    yield Sample("scene", (points, features, boxes, 6))
    yield Sample("more samples than points", (points, features, boxes[:, :1], 70))
    yield Sample("no features", (points, features[..., :0], boxes, 2))
    yield Sample("float32 boxes", (points, features, boxes.float(), 1))

    cloud, box = make.coordinate([[*POINTS_NOT_FINITE, *ON_FACES]]), make.coordinate([[UPRIGHT]])
    numbers = make.feature(torch.arange(14).view(1, 14, 1))
    cycled = torch.tensor([[1, 1, 1, 6], [3, 0.5, 3, 7], [1, 1, 1, 6]])[None, None], torch.zeros(1, 1)
    yield Sample("cycled", (cloud, numbers, box, 3), expected=cycled)
    nothing = torch.zeros(1, 7, 2, 4), torch.ones(1, 7)
    useless = make.coordinate([BOXES_THAT_HOLD_NOTHING])
    yield Sample("empty boxes", (cloud, numbers, useless, 2), expected=nothing)
    yield Sample("no points", (cloud[:, :0], numbers[:, :0], useless, 2), expected=nothing)
    yield Sample("no boxes", (cloud, numbers, box[:, :0], 2), expected=[each[:, :0] for each in nothing])
    points, boxes = _boxes3d.scene(make, 1, 4500, 3, reach=6)
    yield Sample("several blocks", (points, make.feature(make.normal(1, 4500, 35)), boxes, 150), large=True)


@error_inputs("roipoint_pool3d")
def errors(make: Make) -> Iterator[ErrorInput]:
    points, boxes = _boxes3d.scene(make, 2, 4, 3)
    features = make.feature(make.normal(2, 4, 5))
    yield ErrorInput(
        "channels first", (points, features.mT, boxes), ValueError, r"\(2, 4, C\), got \(2, 5, 4\)"
    )
    yield ErrorInput("batch", (points, features, boxes[:1]), ValueError, r"boxes3d .*\(2, T, 7\)")
    yield ErrorInput(
        "no samples", (points, features, boxes, 0), ValueError, "num_sampled_points .*at least 1"
    )
