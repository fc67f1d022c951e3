from collections.abc import Iterator

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


@sample_inputs("upfirdn2d")
def samples(make: Make) -> Iterator[Sample]:
    input, filter = make.feature(make.normal(2, 3, 4, 5)), make.coordinate(make.normal(3, 4))
    yield Sample("doubled", (input, filter, 2, 1, (2, 1, 1, 1)))
    yield Sample("halved, correlated", (input, filter, 1, 2, 2, True, 0.5))
    yield Sample("cropped", (input, filter, 2, 2, (-1, 3, 4, -2)))
    yield Sample("unequal axes", (input, filter, (3, 1), (1, 3), (0, 2)))
    yield Sample("one axis for both", (input, make.coordinate(make.normal(3)), 2))
    yield Sample("no filter", (input, None, 2))
    yield Sample("only padding is left", (input, filter, 1, 1, (-9, 9, 0, 0)))
    ramp, taps = make.feature([[[[1, 2, 3]]]]), make.coordinate([[1, 10]])
    yield Sample("known", (ramp, taps), expected=torch.tensor([[[[12, 23]]]]))
    yield Sample("no images", (input[:0], filter), expected=torch.empty(0, 3, 2, 2))
    tall = make.feature(make.normal(1, 2, 290, 131))
    yield Sample("several bands", (tall, filter, 2, 1, 1), large=True)
    yield Sample("tripled, several vectors wide", (tall[:, :1, :4, :40], filter, 3), large=True)


@error_inputs("upfirdn2d")
def errors(make: Make) -> Iterator[ErrorInput]:
    input, filter = make.feature(make.normal(1, 1, 2, 2)), make.coordinate(make.normal(3, 3))
    yield ErrorInput(
        "large filter", (input, filter), ValueError, r"fit into input of size \(2, 2\).*\(3, 3\)"
    )
    yield ErrorInput("filter rank", (input, filter[None]), ValueError, r"filter .*\(h, w\), got \(1, 3, 3\)")
    yield ErrorInput("no factor", (input, None, 0), ValueError, "up must be at least 1")
    yield ErrorInput("three paddings", (input, None, 1, 1, (1, 1, 1)), ValueError, "padding must be")
