import itertools
from collections.abc import Iterator

import torch

from mmops.layout import Batch, LayoutTensor
from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs

_CHANNELS = {"RGB": 3, "BGR": 3, "GRAY": 1, "YCbCr": 3}


def _pixels(make: Make, *shape: int) -> torch.Tensor:
    return make.feature(make.uniform(*shape, high=256))


@sample_inputs("convert_color", dtypes=(torch.uint8,))
def samples(make: Make) -> Iterator[Sample]:
    image = _pixels(make, 5, 29, 3)
    for source, target in [("RGB", "YCbCr"), ("BGR", "GRAY"), ("YCbCr", "BGR"), ("rgb", "bgr")]:
        yield Sample(f"{source} to {target}", (image, source, target))
    yield Sample("from gray", (image[..., :1], "GRAY", "RGB"))
    yield Sample("planar frames", (LayoutTensor(_pixels(make, 2, 3, 5, 14), "FCHW"), "BGR", "GRAY"))
    yield Sample("planar gray", (LayoutTensor(_pixels(make, 2, 1, 2, 3), "FCHW"), "GRAY", "RGB"))
    yield Sample("batch", (Batch([image, image[:1, :2]]), ["BGR", "RGB"], ["GRAY", "BGR"]))
    yield Sample(
        "known",
        (make.feature([[[0, 0, 0], [255, 255, 255], [255, 0, 0]]]), "RGB", "YCbCr"),
        expected=torch.tensor([[[16, 128, 128], [235, 128, 128], [81, 90, 240]]]),
    )
    # A backend may compile a kernel for each pair of spaces, and `mmops warm` finds them here.
    sources, targets = map(list, zip(*itertools.product(_CHANNELS, repeat=2), strict=True))
    images = [_pixels(make, 5, 29, _CHANNELS[source]) for source in sources]
    yield Sample("every pair", (Batch(images), sources, targets), large=True)
    planar = Batch([each.permute(2, 0, 1).contiguous() for each in images], "CHW")
    yield Sample("every pair, planar", (planar, sources, targets), large=True)
    yield Sample("no rows", (image[:0], "RGB", "GRAY"), expected=torch.empty(0, 29, 1))


@error_inputs("convert_color")
def errors(make: Make) -> Iterator[ErrorInput]:
    image = _pixels(make, 2, 4, 3)
    yield ErrorInput("float", (image.float(), "RGB", "BGR"), TypeError, "dtype uint8 .*, got torch.float32")
    yield ErrorInput("not gray", (image, "GRAY", "RGB"), ValueError, "axis C of size 1 to be GRAY, got 3")
    yield ErrorInput(
        "alpha", (LayoutTensor(image, "HCW"), "RGB", "BGR"), ValueError, "size 3 to be RGB, got 4"
    )
    yield ErrorInput("no channels", (image[..., 0], "GRAY", "RGB"), ValueError, "axis C .*, got layout 'HW'")
    yield ErrorInput("space", (image, "RGB", "HSV"), ValueError, "target must be one of 'RGB', .*, got 'HSV'")
