from collections.abc import Iterator
from math import inf, nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _boxes3d
from mmops.testing.samples._boxes3d import BOXES_THAT_HOLD_NOTHING, ON_FACES, POINTS_NOT_FINITE, UPRIGHT


@sample_inputs("roiaware_pool3d")
def samples(make: Make) -> Iterator[Sample]:
    (points,), (boxes,) = _boxes3d.scene(make, 1, 60, 3)
    scene = boxes, points, make.feature(make.normal(60, 3))
    yield Sample("max", (*scene, (3, 2, 1)))
    yield Sample("avg", (*scene, (1, 2, 2), 128, "avg"))
    yield Sample("max of the first two", (*scene, 1, 3))
    yield Sample("avg of the first two", (*scene, 1, 3, "avg"))
    yield Sample("float32 boxes", (boxes[:1].float(), *scene[1:], 1))

    cloud, box = make.coordinate([*POINTS_NOT_FINITE, *ON_FACES]), make.coordinate([UPRIGHT])
    negative = make.feature(-torch.arange(14)[:, None])
    corners = torch.tensor([-6.0, 0, 0, -7]).view(1, 2, 1, 2, 1)
    yield Sample("on the faces", (box, cloud, negative, (2, 1, 2)), expected=corners)
    useless, zeros = make.coordinate(BOXES_THAT_HOLD_NOTHING), torch.zeros(7, 1, 1, 1, 1)
    yield Sample("empty boxes", (useless, cloud, negative, 1), expected=zeros)
    yield Sample("no points", (useless, cloud[:0], negative[:0], 1), expected=zeros)
    yield Sample("no boxes", (box[:0], cloud, negative, 1), expected=zeros[:0])
    yield Sample("no height", (make.coordinate([[2, 1, 1, 4, 2, 0, 0]]), cloud, negative, 2))
    odd = make.feature([[1, -inf, 1, 0], [1, -inf, nan, inf], [0, -inf, nan, inf]])
    largest = torch.tensor([1, -inf, nan, inf]).view(1, 1, 1, 1, 4)
    yield Sample("ties", (box, make.coordinate([[2, 1, 2]] * 3), odd, 1), expected=largest, smooth=False)

    (points,), (boxes,) = _boxes3d.scene(make, 1, 4500, 3, reach=6)
    scene = boxes, points, make.feature(make.normal(4500, 70))
    yield Sample("several blocks", (*scene, 2, 40), large=True)
    yield Sample("several blocks, avg", (*scene, (2, 1, 1), 40, "avg"), large=True)


@error_inputs("roiaware_pool3d")
def errors(make: Make) -> Iterator[ErrorInput]:
    (points,), (boxes,) = _boxes3d.scene(make, 1, 4, 3)
    scene = boxes, points, make.feature(make.normal(4, 2))
    yield ErrorInput(
        "rows", (*scene[:2], scene[2][:3], 2), ValueError, r"pts_feature .*\(4, C\), got \(3, 2\)"
    )
    yield ErrorInput("columns", (boxes[:, :5], *scene[1:], 2), ValueError, r"rois .*\(T, 7\), got \(3, 5\)")
    yield ErrorInput("two sizes", (*scene, (2, 2)), ValueError, "out_size must have 3 numbers")
    yield ErrorInput("no cells", (*scene, 0), ValueError, "out_size must be 3 positive")
    yield ErrorInput("too many cells", (*scene, 10**4), ValueError, r"product below 2\*\*31")
    yield ErrorInput("no room", (*scene, 2, 1), ValueError, "max_pts_per_voxel must be at least 2")
    yield ErrorInput("mode", (*scene, 2, 8, "sum"), ValueError, "mode must be one of 'max', 'avg'")
