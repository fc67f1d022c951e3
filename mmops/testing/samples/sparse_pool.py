from collections.abc import Iterator

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._sparse import links


@sample_inputs("sparse_max_pool")
def samples(make: Make) -> Iterator[Sample]:
    values, (sources, targets) = make.normal(13, 3), links(make, 4, 13, 9)
    yield Sample("narrow", (make.feature(values), sources, targets))
    yield Sample("several vectors", (make.feature(make.normal(9, 37)), *links(make, 3, 9, 5, share=1)))
    yield Sample("ties", (make.feature(values.sign()), sources, targets), smooth=False)
    hostile, strays = values.clone(), sources.clone()
    hostile[::2, 0], hostile[::3, 1], hostile[:, 2] = torch.nan, torch.inf, -torch.inf
    yield Sample("not finite", (make.feature(hostile), sources, targets), smooth=False)
    strays[3, (sources[3] < 0).nonzero()[0, 0]] = 13
    yield Sample("a source past the last row", (make.feature(values), strays, targets), smooth=False)
    tables = make.index([[1, -1, -1], [0, 1, -1]], torch.int32), make.index([[-1, 0], [0, 1]], torch.int32)
    expected = torch.tensor([[-1.0, 2], [-3, 1], [0, 0]])
    yield Sample("known", (make.feature([[-1, 2], [-3, 1]]), *tables), expected=expected)
    yield Sample("many rows", (make.feature(make.normal(600, 70)), *links(make, 3, 600, 300)), large=True)


@error_inputs("sparse_max_pool")
def errors(make: Make) -> Iterator[ErrorInput]:
    features, (sources, targets) = make.feature(make.normal(13, 3)), links(make, 4, 13, 9)
    yield ErrorInput(
        "rows", (features[:5], sources, targets), ValueError, r"targets must have shape \(4, 5\)"
    )
    yield ErrorInput(
        "taps", (features, sources[:2], targets), ValueError, r"targets must have shape \(2, 13\)"
    )
