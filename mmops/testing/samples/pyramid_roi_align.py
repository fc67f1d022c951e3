from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples import _rois

_SCALES = (1.0, 0.5, 0.25)
# The RoIs of `_rois.INSIDE` have sizes of 5.1, 1.9 and 3.6, and so go to the levels 2, 0 and 1.
_MIN_SIZES = {"min_sizes": (3.0, 4.5)}


def _levels(make: Make, channels: int = 3) -> list[Tensor]:
    return [make.feature(make.normal(2, channels, *size)) for size in ((7, 9), (4, 5), (2, 3))]


def _numbered(make: Make, count: int) -> list[Tensor]:
    """Levels that hold their own numbers, so that a result says which its RoI went to."""
    return [make.feature(torch.full((1, 1, 16, 16), float(number))) for number in range(count)]


@sample_inputs("pyramid_roi_align")
def samples(make: Make) -> Iterator[Sample]:
    levels, rois = _levels(make), make.coordinate(_rois.INSIDE)
    offset = make.coordinate(make.normal(3, 2, 2, 3))
    yield Sample("three levels", (levels, rois, (2, 3), _SCALES), _MIN_SIZES)
    yield Sample("offset", (levels, rois, (2, 3), _SCALES, 0, True, offset, 0.2), _MIN_SIZES)
    yield Sample("unaligned, fixed ratio", (levels, rois, (2, 3), _SCALES, 2, False, offset), _MIN_SIZES)
    yield Sample("one level", (levels[:1], rois, 2, [1.0]))
    yield Sample("unused levels", (levels, rois, (2, 3), _SCALES, 0, True, offset), {"min_sizes": (0, inf)})
    mixed = [levels[0], levels[1].contiguous(memory_format=torch.channels_last), levels[2]]
    yield Sample("mixed formats", (mixed, rois, (2, 3), _SCALES), _MIN_SIZES, same_as="three levels")
    for name, rows in (
        ("over the border", _rois.OVER_THE_BORDER),
        ("degenerate", _rois.DEGENERATE),
        ("not finite", _rois.NOT_FINITE),
        ("huge", _rois.HUGE),
    ):
        yield Sample(name, (levels, make.coordinate(rows), 1, _SCALES), _MIN_SIZES, smooth=False)
    sides = [
        (111.9, 112),
        (112, 112),
        (56, 224),
        (223, 224),
        (448, 112),
        (448, 448),
        (896, 896),
        (4000, 3000),
    ]
    yield Sample(
        "six levels, by the paper's rule",
        (
            _numbered(make, 6),
            make.coordinate([[0, -w / 2, -h / 2, w / 2, h / 2] for w, h in sides]),
            1,
            [1 / (4 << number) for number in range(6)],
            1,
        ),
        expected=torch.tensor([0.0, 1, 1, 1, 2, 3, 4, 5]).view(-1, 1, 1, 1),
    )
    yield Sample("no RoIs", (levels, rois[:0], 2, _SCALES), expected=torch.empty(0, 3, 2, 2))
    yield Sample("no channels", (_levels(make, 0), rois, 2, _SCALES), expected=torch.empty(3, 0, 2, 2))
    yield Sample(
        "bad batch index",
        ([torch.ones_like(each) for each in levels], make.coordinate(_rois.BAD_BATCH_INDEX), 2, _SCALES),
        _MIN_SIZES,
        expected=_rois.ones_then_nan_rows(),
        host_raises="rois row 1 has batch index 2",
    )
    finest, many = _rois.many(make)
    large = [finest, *[make.feature(make.normal(3, 19, *size)) for size in ((15, 17), (8, 9))]]
    moves = make.coordinate(make.normal(len(many), 2, 3, 2))
    yield Sample("hundreds of RoIs", (large, many, (3, 2), _SCALES, 0, True, moves), _MIN_SIZES, large=True)
    for name, crowded, many in _rois.crowded(make):
        call = [crowded[..., :3, :3], crowded], many, (2, 1), (0.25, 1.0)
        yield Sample(name, call, {"min_sizes": [1e-3]}, large=True)


@error_inputs("pyramid_roi_align")
def errors(make: Make) -> Iterator[ErrorInput]:
    levels, rois = _levels(make), make.coordinate(_rois.INSIDE)
    first, second, _ = levels
    for name, inputs, error, pattern in (
        ("one map", first, TypeError, "inputs must be a list of feature maps, got Tensor"),
        ("no levels", [], ValueError, "inputs must have 1 to 6 levels, got 0"),
        ("seven levels", [first] * 7, ValueError, "inputs must have 1 to 6 levels, got 7"),
        ("a gap", [first, None, second], TypeError, r"inputs\[1\] must be a tensor, got NoneType"),
        ("rank", [first[0]] * 3, ValueError, r"inputs\[0\] must have shape \(N, C, H, W\)"),
        ("channels", [first, second[:, :2], second], ValueError, r"inputs\[1\] .*\(2, 3, H, W\)"),
        ("images", [first, second, second[:1]], ValueError, r"inputs\[2\] .*\(2, 3, H, W\)"),
        ("no pixels", [first, second, second[:, :, :0]], ValueError, r"inputs\[2\] must have pixels"),
        ("too many scales", levels[:2], ValueError, "spatial_scales .* each of 2 levels, got 3"),
    ):
        yield ErrorInput(name, (inputs, rois, 2, _SCALES), error, pattern)
    yield ErrorInput("rois columns", (levels, rois[:, 1:], 2, _SCALES), ValueError, r"rois .*\(K, 5\)")
    yield ErrorInput("one scale", (levels, rois, 2, 0.5), TypeError, "spatial_scales must be a list")
    yield ErrorInput("coarse to fine", (levels, rois, 2, _SCALES[::-1]), ValueError, "from fine to coarse")
    call = levels, rois, 2, _SCALES
    yield ErrorInput(
        "min_sizes", call, ValueError, "min_sizes must have one number fewer", {"min_sizes": [1]}
    )
    yield ErrorInput("offset", call, ValueError, r"offset must have shape \(3, 2, 2, 2\)", {"offset": rois})
