import itertools
import random

import cv2
import numpy as np
import pytest
import torch
from skimage import color

import mmops
from mmops.layout import Batch, LayoutTensor
from mmops.ops import convert_color
from mmops.testing import assert_close

SPACES = ("RGB", "BGR", "GRAY", "YCbCr")
# Every corner of the colour cube, in an image large enough for two threads and no multiple of a block.
LEVELS = np.linspace(0, 255, 67).round().astype(np.uint8)
CUBE = np.stack(np.meshgrid(LEVELS, LEVELS, LEVELS), axis=-1).reshape(67, -1, 3)
GRAYS = np.arange(256, dtype=np.uint8).reshape(2, 128, 1)


def luma(rgb):
    return rgb @ np.array([[0.299], [0.587], [0.114]])


TO_RGB = {
    "RGB": lambda x: x,
    "BGR": lambda x: x[..., ::-1],
    "GRAY": lambda x: x.repeat(3, -1),
    "YCbCr": lambda x: color.ycbcr2rgb(x) * 255,
}
FROM_RGB = {**TO_RGB, "GRAY": luma, "YCbCr": lambda x: color.rgb2ycbcr(x / 255)}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SPACES, repeat=2)))
def test_every_pair_is_scikit_images_value_rounded(source, target):
    x = GRAYS if source == "GRAY" else CUBE
    exact = FROM_RGB[target](TO_RGB[source](x.astype(float))).clip(0, 255)
    result = convert_color(x, source, target)
    assert result.dtype == np.uint8 and result.shape == exact.shape
    assert np.abs(result - exact).max() < 0.52
    with mmops.use_backend("reference"):
        assert np.array_equal(convert_color(x, source, target), result)


@pytest.mark.parametrize(("source", "code"), [("RGB", cv2.COLOR_RGB2GRAY), ("bgr", cv2.COLOR_BGR2GRAY)])
def test_gray_is_opencvs(source, code):
    difference = convert_color(CUBE, source, "Gray")[..., 0].astype(int) - cv2.cvtColor(CUBE, code)
    assert np.abs(difference).max() <= 1


def test_random_layouts_shapes_and_strides():
    draw = random.Random(0)
    pairs = [("RGB", "YCbCr"), ("YCbCr", "BGR"), ("BGR", "GRAY"), ("GRAY", "RGB"), ("RGB", "BGR")]
    for source, target in pairs * 30:
        layout = "".join(draw.sample("FHWC", 4))
        shape = draw.choice([1, 3]), draw.choice([1, 2, 9]), draw.choice([1, 7, 63, 64, 65, 200])
        x = torch.randint(256, (*shape, 1 if source == "GRAY" else 3), dtype=torch.uint8)
        with mmops.use_backend("reference"):
            expected = torch.einsum(f"FHWC->{layout}", convert_color(x, source, target))
        x = torch.einsum(f"FHWC->{layout}", x)
        x = x.contiguous() if draw.random() < 0.7 else x
        assert_close(convert_color(LayoutTensor(x, layout), source, target), LayoutTensor(expected, layout))


def test_threads_may_part_inside_a_plane():
    frames = torch.randint(256, (3, 3, 301, 203), dtype=torch.uint8)
    assert_close(
        convert_color(LayoutTensor(frames, "FCHW"), "RGB", "BGR"), LayoutTensor(frames.flip(1), "FCHW")
    )


def test_a_batch_takes_spaces_for_each_sample():
    result = convert_color(Batch([CUBE[:2, :3], GRAYS], "HWC"), ["bgr", "gray"], "RGB")
    assert_close(result, Batch([CUBE[:2, :3, ::-1], GRAYS.repeat(3, -1)], "HWC"))


def test_compiles():
    def gray(x):
        return convert_color(x, "ycbcr", "GRAY")

    x = LayoutTensor(CUBE[:4, :5], "HWC")
    assert_close(torch.compile(gray, fullgraph=True, dynamic=True, backend="aot_eager")(x), gray(x))
