import itertools
import random

import cv2
import numpy as np
import pytest
import torch

from mmops.layout import Batch, LayoutTensor
from mmops.ops import flip
from mmops.testing import assert_close
from tests.versions import needs_torch


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layout", ["DHWC", "CDHW", "FDHWC", "FCDHW", "WDH"])
def test_all_eight_flips_agree_with_numpy(layout):
    sizes = {"F": 2, "D": 3, "H": 4, "W": 5, "C": 3}
    x = pixels(*map(sizes.get, layout))
    for flags in itertools.product((False, True), repeat=3):
        axes = [layout.index(letter) for letter in itertools.compress("WHD", flags)]
        assert_close(flip(LayoutTensor(x, layout), *flags), LayoutTensor(np.flip(x.numpy(), axes), layout))


@pytest.mark.parametrize(("flags", "code"), [((True, False), 1), ((False, True), 0), ((True, True), -1)])
def test_a_large_odd_frame_agrees_with_opencv(flags, code):
    frame = pixels(721, 1283, 3).numpy()
    result = flip(frame, *flags)
    assert isinstance(result, np.ndarray) and np.array_equal(result, cv2.flip(frame, code))


def test_every_pixel_size_at_every_edge_of_a_block():
    for channels, width in itertools.product(
        range(1, 18), (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130)
    ):
        x = pixels(2, width, channels)
        assert torch.equal(flip(x, True), x.flip(1)), (channels, width)


def test_random_shapes_strides_and_dtypes():
    draw = random.Random(0)
    dtypes = [torch.uint8, torch.bool, torch.uint16, torch.half, torch.int32, torch.double, torch.complex128]
    for _ in range(300):
        layout = "".join(draw.sample("FDHWC", draw.randint(1, 5)))
        memory = draw.sample(range(len(layout)), len(layout))
        x = pixels(*[draw.choice([1, 2, 3, 7, 20]) for _ in layout]).to(draw.choice(dtypes)).permute(memory)
        x = x[draw.choice([slice(None), slice(1, None), slice(None, None, 2)])]
        flags = [letter in layout and draw.random() < 0.6 for letter in "WHD"]
        expected = np.flip(x.numpy(), [layout.index(letter) for letter in itertools.compress("WHD", flags)])
        assert np.array_equal(flip(LayoutTensor(x, layout), *flags).data.numpy(), expected), (layout, flags)


def test_no_flip_is_still_a_copy():
    x = pixels(2, 3, 3)
    assert torch.equal(flip(x), x) and flip(x).data_ptr() != x.data_ptr()


def test_a_channels_first_view_stays_one():
    x = pixels(4, 5, 3).permute(2, 0, 1)
    result = flip(LayoutTensor(x, "CHW"), horizontal=True).data
    assert torch.equal(result, x.flip(2)) and result.stride() == x.stride()


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("layout", [None, "HWC"])
def test_a_batch_takes_a_flag_for_each_sample(kind, layout):
    a, b = pixels(2, 3, 3), pixels(5, 4, 1)
    result = flip(Batch([a, b], layout), horizontal=kind([True, False]), vertical=True)
    assert_close(result, Batch([a.flip(0, 1), b.flip(0)], layout))


def test_stacked_samples_take_a_flag_each_too():
    a, b = pixels(2, 3, 4, 5)
    result = flip(LayoutTensor(torch.stack([a, b], 1), "CNHW"), horizontal=[True, False], vertical=True)
    assert_close(result, LayoutTensor(torch.stack([a.flip(1, 2), b.flip(1)], 1), "CNHW"))


def test_an_empty_batch_keeps_its_layout():
    assert_close(flip(Batch([], "CHW"), True), Batch([], "CHW"))


@needs_torch("2.9", "a Batch inside a whole graph")
def test_compiles_on_a_batch():
    def mirror(batch):
        return flip(batch, [True, False], True)

    batch = Batch([pixels(3, 4, 5), pixels(6, 7, 3).permute(2, 0, 1)], "CHW")
    assert_close(
        torch.compile(mirror, fullgraph=True, dynamic=True, backend="aot_eager")(batch), mirror(batch)
    )
