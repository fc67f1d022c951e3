from collections.abc import Iterator

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def _pair(make: Make, *shape: int) -> tuple[Tensor, Tensor]:
    return make.feature(make.normal(*shape)), make.feature(make.normal(*shape))


@sample_inputs("correlation")
def samples(make: Make) -> Iterator[Sample]:
    first, second = _pair(make, 2, 3, 4, 5)
    yield Sample("one step", (first, second))
    yield Sample("in place", (first, second, 0))
    yield Sample("unequal steps, past the map", (first, second, 2, (1, 3)))
    yield Sample("wide, many channels", (*_pair(make, 1, 9, 2, 35), 2))
    rows = make.feature([[[[1, 2]]]]), make.feature([[[[3, 5]]]])
    known = torch.zeros(1, 3, 3, 1, 2)
    known[0, 1, :, 0] = torch.tensor([[0, 6], [3, 10], [5, 0]])
    yield Sample("known", rows, expected=known)
    yield Sample("no images", (first[:0], second[:0]), expected=torch.empty(0, 3, 3, 4, 5))
    yield Sample("no channels", (first[:, :0], second[:, :0]), expected=torch.zeros(2, 3, 3, 4, 5))
    yield Sample("a map of many tiles", (*_pair(make, 2, 13, 19, 37), 3, 2), large=True)


@error_inputs("correlation")
def errors(make: Make) -> Iterator[ErrorInput]:
    first, second = _pair(make, 1, 2, 3, 4)
    yield ErrorInput(
        "sizes", (first, second[:, :1]), ValueError, r"input2 .*\(1, 2, 3, 4\), got \(1, 1, 3, 4\)"
    )
    yield ErrorInput("far", (first, second, 10**6), ValueError, "max_displacement must be at most 128")
