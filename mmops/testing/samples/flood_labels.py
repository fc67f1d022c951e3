from collections.abc import Iterator

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def _scene(make: Make, height: int, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A few labelled pixels, most of them seeds, among free and closed ones."""
    kind, names = make.uniform(height, width), make.uniform(height, width, low=1, high=5).long()
    labels = make.index(names * (kind < 0.1) - (kind > 0.8).long(), torch.int32)
    seeds = make.index(make.uniform(height, width) < 0.8, torch.int32)
    embedding, centres = make.normal(height, width, 3), make.normal(5, 3) / 2
    return labels, seeds, make.coordinate(embedding, make.dtype), make.coordinate(centres, make.dtype)


@sample_inputs("flood_labels")
def samples(make: Make) -> Iterator[Sample]:
    labels, seeds, embedding, centres = _scene(make, 9, 11)
    yield Sample("by embedding", (labels, seeds, embedding, centres, 2.0))
    yield Sample("everywhere", (labels, seeds))
    yield Sample("int64", (labels.long(), seeds.long()), same_as="everywhere")
    yield Sample("labels with no centre", (labels, seeds, embedding, centres[:3], 2.0))
    row = make.index([[2, 0, 0, 0, 1, -1, 0]], torch.int32)
    yield Sample("the earlier seed wins", (row, row), expected=torch.tensor([[2, 2, 2, 1, 1, -1, 0]]))
    row, places = make.index([[0, 1, 0]], torch.int32), make.coordinate([[[3], [1], [2.5]]])
    within = row, row, places, make.coordinate([[0], [1]]), 2.0
    yield Sample("at the radius", within, expected=torch.tensor([[0, 1, 1]]))
    edge = make.index([[-1, 1], [0, -1]], torch.int32)
    yield Sample("no way round the edge", (edge, edge), expected=edge.cpu())
    yield Sample("no rows", (labels[:0], seeds[:0]), expected=torch.empty(0, 11))
    yield Sample("thousands of pixels", (*_scene(make, 70, 90), 2.2), large=True)


@error_inputs("flood_labels")
def errors(make: Make) -> Iterator[ErrorInput]:
    labels, seeds, embedding, centres = _scene(make, 2, 3)
    yield ErrorInput("seeds", (labels, seeds[:1]), ValueError, r"seeds .*\(2, 3\), got \(1, 3\)")
    yield ErrorInput(
        "centres", (labels, seeds, embedding, centres[:, :2]), ValueError, r"centres .*\(labels, 3\)"
    )
