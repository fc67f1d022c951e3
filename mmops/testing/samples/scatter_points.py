from collections.abc import Iterator
from math import inf, nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


@sample_inputs("dynamic_scatter")
def samples(make: Make) -> Iterator[Sample]:
    feats, cells = make.feature(make.normal(24, 3)), make.uniform(24, 3, low=-0.2, high=2).floor()
    coors = make.index(cells, torch.int32)
    for reduce_type in ("max", "mean", "sum"):
        yield Sample(reduce_type, (feats, coors, reduce_type))
    yield Sample("int64", (feats, make.index(cells)), same_as="max")
    yield Sample("coordinates too wide for one key", (feats, make.index(cells * 2**40), "mean"))

    rows, batches = (
        make.feature([[1], [2], [4], [-8]]),
        make.index([[1, 0, 0, 2], [0, 5, 0, 0]] * 2, torch.int32),
    )
    sums = torch.tensor([[-6.0], [5]]), torch.tensor([[0, 5, 0, 0], [1, 0, 0, 2]])
    yield Sample("batches in any order", (rows, batches, "sum"), expected=sums)
    odd = make.feature([[1, -inf, 1, 0, -3], [1, -inf, nan, inf, -4], [0, -inf, nan, inf, -3]])
    largest = torch.tensor([[1, -inf, nan, inf, -3]]), torch.tensor([[7]])
    yield Sample("ties", (odd, make.index([[7]] * 3, torch.int32)), expected=largest, smooth=False)
    nothing = torch.empty(0, 3), torch.empty(0, 3)
    yield Sample("all dropped", (feats, -1 - coors.abs()), expected=nothing, smooth=False)
    yield Sample("no points", (feats[:0], coors[:0]), expected=nothing)

    feats, cells = make.feature(make.normal(1100, 70)), (make.normal(1100, 2) * 1.5 + 3).floor()
    yield Sample("several blocks", (feats, make.index(cells, torch.int32)), large=True)
    yield Sample("several blocks, mean", (feats[:, :5], make.index(cells, torch.int32), "mean"), large=True)
    yield Sample(
        "a voxel to most points", (feats[:300, :2], make.index(make.uniform(300, 2, high=40))), large=True
    )


@error_inputs("dynamic_scatter")
def errors(make: Make) -> Iterator[ErrorInput]:
    feats, coors = make.feature(make.normal(4, 2)), make.index([[0, 1, 2]] * 4)
    yield ErrorInput("rows", (feats, coors[:3]), ValueError, r"coors .*\(4, D\), got \(3, 3\)")
    yield ErrorInput("float coordinates", (feats, coors.float()), TypeError, "coors .*got torch.float32")
    yield ErrorInput("no channels", (feats[:, :0], coors), ValueError, "must have columns")
    yield ErrorInput("reduction", (feats, coors, "min"), ValueError, "reduce_type must be one of")
