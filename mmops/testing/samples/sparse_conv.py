from collections.abc import Iterator

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._sparse import links


def _call(make: Make, taps: int, rows: tuple[int, int], channels: tuple[int, int]) -> tuple[Tensor, ...]:
    features, weight = make.normal(rows[0], channels[0]), make.normal(taps, *channels)
    return make.feature(features), make.feature(weight), *links(make, taps, *rows)


@sample_inputs("sparse_convolution")
def samples(make: Make) -> Iterator[Sample]:
    features, weight, sources, targets = _call(make, 4, (13, 9), (3, 5))
    yield Sample("narrow", (features, weight, sources, targets))
    yield Sample("whole vectors", _call(make, 2, (9, 15), (16, 16)))
    yield Sample("one of each", _call(make, 1, (1, 1), (1, 1)))
    yield Sample("int64 tables", (features, weight, sources.long(), targets.long()), same_as="narrow")
    yield Sample("no links", (features, weight, torch.full_like(sources, -1), torch.full_like(targets, -1)))
    hostile, strays = features.cpu().clone(), sources.clone()
    hostile[4, 1] = torch.nan
    yield Sample("NaN", (make.feature(hostile), weight, sources, targets), smooth=False)
    strays[3, (sources[3] < 0).nonzero()[:2, 0]] = make.index([13, 2**31 - 1], torch.int32)
    yield Sample("sources past the last row", (features, weight, strays, targets), smooth=False)
    tables = make.index([[1, -1], [0, 1]], torch.int32), make.index([[-1, 0], [0, 1]], torch.int32)
    yield Sample(
        "known",
        (make.feature([[1, 2], [3, 4]]), make.feature([[[1], [10]], [[2], [-1]]]), *tables),
        expected=torch.tensor([[43.0], [2]]),
    )
    no_inputs = features[:0], weight, torch.full_like(sources, -1), targets[:, :0]
    yield Sample("no inputs", no_inputs, expected=torch.zeros(9, 5))
    yield Sample("many rows", _call(make, 2, (3000, 4915), (4, 7)), large=True)
    yield Sample("many channels", _call(make, 3, (150, 140), (70, 133)), large=True)
    yield Sample("a backbone's channels", _call(make, 3, (50, 47), (96, 128)), large=True)


@error_inputs("sparse_convolution")
def errors(make: Make) -> Iterator[ErrorInput]:
    features, weight, sources, targets = _call(make, 4, (13, 9), (3, 5))
    for name, args, match in (
        ("channels", (features[:, :2], weight, sources, targets), r"weight must have shape \(4, 2, out\)"),
        ("taps", (features, weight[:3], sources, targets), r"weight must have shape \(4, 3, out\)"),
        ("rows", (features[:5], weight, sources, targets), r"targets must have shape \(4, 5\)"),
        ("rank", (features[0], weight, sources, targets), r"features must have shape \(N, C\)"),
    ):
        yield ErrorInput(name, args, ValueError, match)
    floats = features, weight, sources.float(), targets
    yield ErrorInput("floats", floats, TypeError, "sources must have one of the dtypes")
