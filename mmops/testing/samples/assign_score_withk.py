from collections.abc import Iterator

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._clouds import choices


def _drawn(make: Make, centres: int, neighbours: int, bank: int, channels: int) -> tuple[Tensor, ...]:
    scores = make.feature(make.normal(2, centres, neighbours, bank))
    features = make.feature(make.normal(2, 2, 7, bank, channels))
    return scores, *features, choices(make, 7, 2, centres, neighbours, dtype=torch.int64)


@sample_inputs("assign_score_withk")
def samples(make: Make) -> Iterator[Sample]:
    *inputs, indices = _drawn(make, 3, 4, 2, 5)
    yield Sample("sum", (*inputs, indices))
    yield Sample("max sums too", (*inputs, indices.int(), "max"), same_as="sum")
    yield Sample("many", _drawn(make, 9, 18, 3, 35), large=True)
    scores, points = make.feature(torch.full((1, 2, 3, 1), 2.0)), make.feature([[[[5]], [[7]]]])
    known = scores, points, make.feature([[[[1]], [[3]]]]), make.index([[[1, 0, 2], [-1, 0, 1]]])
    yield Sample("out of range", known, expected=torch.tensor([[[[8, 4, 0], [0, 0, 0.0]]]]))
    yield Sample("no centres", _drawn(make, 0, 4, 2, 5), expected=torch.empty(2, 5, 0, 4))


@error_inputs("assign_score_withk")
def errors(make: Make) -> Iterator[ErrorInput]:
    call = scores, points, centres, indices = _drawn(make, 3, 4, 2, 5)
    yield ErrorInput("bank", (scores[..., :1], *call[1:]), ValueError, r"point_features .*\(2, N, 1, C\)")
    yield ErrorInput("centres", (scores, points, centres[:, :3], indices), ValueError, "center_features must")
    yield ErrorInput("indices", (*call[:3], indices[:, :2]), ValueError, r"knn_idx .*\(2, 3, 4\)")
    yield ErrorInput("aggregate", (*call, "min"), ValueError, "aggregate must be one of")
