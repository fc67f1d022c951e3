import itertools
from collections.abc import Iterator

import torch

from mmops.layout import Batch, LayoutTensor
from mmops.testing.sample import FLOAT_DTYPES, ErrorInput, Make, Sample, error_inputs, sample_inputs


def _pixels(make: Make, *shape: int) -> torch.Tensor:
    return make.feature(make.uniform(*shape, high=255))


@sample_inputs("flip", dtypes=(*FLOAT_DTYPES, torch.uint8))
def samples(make: Make) -> Iterator[Sample]:
    volume = _pixels(make, 2, 3, 5, 3)
    yield Sample("image", (_pixels(make, 3, 70, 3),), {"horizontal": True})
    for flags in itertools.product((True, False), repeat=3):
        yield Sample(f"volume {flags}", (volume, *flags))
    yield Sample("channels first", (LayoutTensor(_pixels(make, 2, 3, 70), "CHW"), True, True))
    yield Sample("frames", (LayoutTensor(volume, "FHWC"), False, True))
    yield Sample("one column", (volume[:, :, :1], True))
    counting = make.feature([[1, 2, 3], [4, 5, 6]])
    yield Sample("known", (counting, True), expected=torch.tensor([[3, 2, 1], [6, 5, 4]]))
    yield Sample("batch", (Batch([volume[0], _pixels(make, 4, 2, 3)], "HWC"), [True, False], [False, True]))
    yield Sample("no rows", (volume[:, :0], True, True), expected=torch.empty(2, 0, 5, 3))


@error_inputs("flip")
def errors(make: Make) -> Iterator[ErrorInput]:
    image = _pixels(make, 2, 4, 3)
    yield ErrorInput(
        "no depth", (image, False, False, True), ValueError, "axis D for a depthwise flip, got layout 'HWC'"
    )
    yield ErrorInput("no width", (LayoutTensor(image, "H?C"), True), ValueError, r"axis W .* 'H\?C'")
    yield ErrorInput("rank", (image[None, None], True), ValueError, r"HWC or DHWC, got .* \(1, 1, 2, 4, 3\)")
    yield ErrorInput("list", ([image], True), TypeError, "x must be a tensor or a NumPy array, got list")
    yield ErrorInput("flag", (image, "yes"), TypeError, "horizontal must be True or False")
    yield ErrorInput(
        "flags", (Batch([image] * 3), [True, False]), ValueError, "horizontal must .* 3 samples, got 2"
    )
