from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs

# Takes the input, offset, mask, weight and bias, and returns those that the op has.
Select = Callable[..., tuple[Any, ...]]

_HOSTILE = (torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 2.0**31, -(2.0**31), 2.0**32)


def _plain(input: Any, offset: Any, mask: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
    return input, offset, weight


def _modulated(*tensors: Any) -> tuple[Any, ...]:
    return tensors


def _tensors(
    make: Make, input: tuple[int, ...], weight: tuple[int, ...], size: tuple[int, int], deform_groups: int = 1
) -> list[Tensor]:
    samples = deform_groups * weight[2] * weight[3]
    return [
        make.feature(make.normal(*input)),
        make.coordinate(1.5 * make.normal(input[0], 2 * samples, *size)),
        make.coordinate(make.uniform(input[0], samples, *size)),
        make.feature(make.normal(*weight)),
        make.feature(make.normal(weight[0])),
    ]


def _samples(make: Make, select: Select) -> Iterator[Sample]:
    input, offset, mask, weight, bias = tensors = _tensors(make, (2, 3, 4, 5), (4, 3, 2, 2), (3, 4))
    yield Sample("2x2", select(*tensors))
    for name, input_shape, weight_shape, size, options in (
        ("both kinds of group", (2, 12, 3, 3), (4, 6, 1, 2), (3, 2), (1, 0, 1, 2, 3)),
        ("3x3", (1, 2, 3, 4), (2, 2, 3, 3), (3, 4), (1, 1, 1, 1, 1)),
        ("unequal axes", (1, 2, 7, 5), (3, 2, 2, 3), (4, 5), ((2, 1), (1, 2), (1, 2), 1, 1)),
        ("depthwise", (2, 3, 3, 4), (3, 1, 1, 1), (3, 4), (1, 0, 1, 3, 3)),
        ("many channels", (1, 83, 2, 3), (70, 83, 1, 2), (2, 2), (1, 0, 1, 1, 1)),
        ("wide groups", (1, 64, 2, 3), (34, 32, 2, 1), (1, 3), (1, 0, 1, 2, 2)),
        ("many positions", (1, 2, 15, 14), (2, 2, 1, 1), (15, 14), (1, 0, 1, 1, 1)),
        ("batch of 80", (80, 1, 1, 2), (2, 1, 1, 1), (1, 2), (1, 0, 1, 1, 1)),
        ("smaller than the kernel", (1, 2, 1, 1), (2, 2, 2, 2), (2, 2), (1, 1, 1, 1, 1)),
    ):
        yield Sample(name, (*select(*_tensors(make, input_shape, weight_shape, size, options[4])), *options))

    whole = offset.round()  # Samples fall on pixels, and on the lines at which the map ends.
    yield Sample("whole offsets", select(input, whole, mask, weight, bias), smooth=False)
    yield Sample("far outside", select(input, offset + 50, mask, weight, bias))
    yield Sample("half offsets", select(input, offset.half(), mask.half(), weight, bias), smooth=False)
    hostile = offset.cpu().clone()
    for at, value in enumerate(_HOSTILE):
        hostile[at % 2, at % 3, at // 4, at % 4] = value
    yield Sample("not finite", select(input, make.coordinate(hostile), mask, weight, bias), smooth=False)
    spiked = input.cpu().clone()
    spiked[0, 0, 0, 0] = torch.inf  # A kernel that points outside corners at pixel 0 would spread this.
    moved = offset.abs() + 1
    yield Sample("infinite feature", select(make.feature(spiked), moved, mask, weight, bias), smooth=False)

    counting = make.feature(torch.arange(1, 5).reshape(1, 1, 2, 2))
    down = make.coordinate(torch.tensor([0.5, 0]).reshape(1, 2, 1, 1).repeat(1, 1, 2, 2))
    ones = make.coordinate(torch.ones(1, 1, 2, 2))
    yield Sample(
        "known",
        select(counting, down, ones, make.feature([[[[2]]]]), None),
        expected=torch.tensor([[[[4.0, 6], [3, 4]]]]),
        smooth=False,
    )
    yield Sample(
        "no images", select(input[:0], offset[:0], mask[:0], weight, bias), expected=torch.empty(0, 4, 3, 4)
    )
    many = _tensors(make, (2, 18, 23, 26), (20, 18, 3, 3), (23, 26))
    yield Sample("a map of many tiles", (*select(*many), 1, 1), large=True)


def _errors(make: Make, select: Select) -> Iterator[ErrorInput]:
    input, offset, mask, weight, bias = tensors = _tensors(make, (2, 4, 4, 5), (6, 4, 2, 2), (3, 4))
    for name, changed, match in (
        ("3-D input", {0: input[0]}, r"input must have shape \(N, C, H, W\), got \(4, 4, 5\)"),
        ("no pixels", {0: input[:, :, :0]}, "input may be empty in its first dimension only"),
        ("small input", {0: input[:, :, :1]}, r"input of size \(1, 5\) .* kernel of size \(2, 2\)"),
        ("small offset", {1: offset[..., :3]}, r"offset must have shape \(2, 8, 3, 4\), got \(2, 8, 3, 3\)"),
        ("transposed offset", {1: offset.mT}, r"offset must have shape \(2, 8, 3, 4\), got \(2, 8, 4, 3\)"),
        ("offset batch", {1: offset[:1]}, r"offset must have shape \(2, 8, 3, 4\), got \(1, 8, 3, 4\)"),
        ("weight", {3: weight[:, :2]}, r"weight must have shape \(6, 4, 2, 2\), got \(6, 2, 2, 2\)"),
    ):
        yield ErrorInput(
            name, select(*(changed.get(at, t) for at, t in enumerate(tensors))), ValueError, match
        )
    yield ErrorInput(
        "integers", select(input.int(), offset, mask, weight, bias), TypeError, "input must have"
    )
    for option, value, match in (
        ("stride", 0, "stride must be at least 1, got 0"),
        ("padding", (0, -1), "padding must be at least 0, got -1"),
        ("dilation", 10**9, "dilation must be at most 65536"),
        ("groups", 4, "groups must divide the 6 output channels, got 4"),
        ("deform_groups", 3, "deform_groups must divide the 4 input channels, got 3"),
    ):
        yield ErrorInput(option, select(*tensors), ValueError, match, {option: value})


@sample_inputs("deform_conv2d")
def plain_samples(make: Make) -> Iterator[Sample]:
    yield from _samples(make, _plain)


@sample_inputs("modulated_deform_conv2d")
def modulated_samples(make: Make) -> Iterator[Sample]:
    yield from _samples(make, _modulated)
    input, offset, mask, weight, bias = _tensors(make, (2, 2, 2, 3), (3, 2, 1, 2), (3, 4))
    yield Sample("larger offset and mask", (input, offset, mask, weight, bias))
    yield Sample("empty bias", (input, offset[..., :2, :2], mask[..., :2, :2], weight, bias[:0]))


@error_inputs("deform_conv2d")
def plain_errors(make: Make) -> Iterator[ErrorInput]:
    yield from _errors(make, _plain)
    input, offset, _, weight, bias = _tensors(make, (1, 1, 2, 2), (1, 1, 1, 1), (3, 3))
    yield ErrorInput("large offset", (input, offset, weight), ValueError, r"shape \(1, 2, 2, 2\), got")
    yield ErrorInput("bias", (input, offset, weight), ValueError, "bias must be False", {"bias": bias})


@error_inputs("modulated_deform_conv2d")
def modulated_errors(make: Make) -> Iterator[ErrorInput]:
    yield from _errors(make, _modulated)
    input, offset, mask, weight, bias = _tensors(make, (1, 1, 2, 2), (3, 1, 1, 1), (2, 2))
    match = r"mask must have shape \(1, 1, 2, 2\), got \(1, 1, 1, 2\)"
    yield ErrorInput("small mask", (input, offset, mask[:, :, :1], weight), ValueError, match)
    yield ErrorInput("no mask", (input, offset, None, weight), TypeError, "mask must be a tensor")
    match = r"bias must have shape \(3,\), got \(2,\)"
    yield ErrorInput("bias", (input, offset, mask, weight, bias[:2]), ValueError, match)
