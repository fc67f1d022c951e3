from collections.abc import Iterator
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def _call(
    make: Make, shape: tuple[int, int, int, int], size: int, groups: int, scale: int
) -> tuple[Any, ...]:
    masks = make.uniform(shape[0], groups * size**2, shape[2] * scale, shape[3] * scale)
    return make.feature(make.normal(*shape)), make.coordinate(masks), size, groups, scale


@sample_inputs("carafe")
def samples(make: Make) -> Iterator[Sample]:
    features, masks, *options = _call(make, (2, 3, 3, 4), 3, 1, 2)
    yield Sample("3x3, doubled", (features, masks, *options))
    yield Sample("groups, tripled", _call(make, (2, 6, 2, 3), 3, 2, 3))
    yield Sample("window larger than the map", _call(make, (1, 2, 1, 2), 5, 1, 2))
    yield Sample("one tap, same size", _call(make, (1, 2, 3, 2), 1, 2, 1))
    yield Sample("many channels", _call(make, (1, 150, 2, 2), 3, 2, 2))
    yield Sample("wide", _call(make, (1, 5, 2, 37), 5, 1, 2))
    yield Sample("tall", _call(make, (1, 2, 21, 2), 5, 1, 2))
    yield Sample("half masks", (features, masks.half(), *options), smooth=False)
    hostile = masks.cpu().clone()
    hostile[0, 4, 2, 3], hostile[1, 0, 0, 0] = torch.inf, torch.nan
    yield Sample("not finite", (features, make.coordinate(hostile), *options), smooth=False)
    yield Sample(
        "known",
        (make.feature([[[[1, 2]]]]), make.coordinate(torch.arange(18).reshape(1, 9, 1, 2)), 3, 1, 1),
        expected=torch.tensor([[[[8.0 + 2 * 10, 7 + 2 * 9]]]]),
    )
    yield Sample("no images", (features[:0], masks[:0], *options), expected=torch.empty(0, 3, 6, 8))
    yield Sample("a map of many tiles", _call(make, (2, 18, 19, 21), 3, 1, 2), large=True)


@error_inputs("carafe")
def errors(make: Make) -> Iterator[ErrorInput]:
    features, masks, *_ = _call(make, (2, 3, 3, 4), 3, 1, 2)
    for name, options, match in (
        ("even kernel", (2, 1, 2), "kernel_size must be odd, got 2"),
        ("groups", (3, 2, 2), "group_size must divide the 3 channels, got 2"),
        ("no scale", (3, 1, 0), "scale_factor must be at least 1, got 0"),
        ("masks", (3, 1, 3), r"masks must have shape \(2, 9, 9, 12\), got \(2, 9, 6, 8\)"),
    ):
        yield ErrorInput(name, (features, masks, *options), ValueError, match)
    yield ErrorInput("fraction", (features, masks, 3, 1, 1.5), TypeError, "scale_factor must be an integer")
