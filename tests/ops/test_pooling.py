"""RoIAlign, DeformRoIPool and RoIPool against plain loops and torchvision."""

import itertools
import math

import pytest
import torch
import torchvision

import mmops
from mmops.ops import RoIAlign, deform_roi_pool, roi_align, roi_pool
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")


def bilinear(plane, y, x):
    height, width = plane.shape[1:]
    if y < -1 or y > height or x < -1 or x > width:
        return plane[:, 0, 0] * 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    top, left = int(y), int(x)
    bottom, right = min(top + 1, height - 1), min(left + 1, width - 1)
    upper = plane[:, top, left] * (1 - (x - left)) + plane[:, top, right] * (x - left)
    lower = plane[:, bottom, left] * (1 - (x - left)) + plane[:, bottom, right] * (x - left)
    return upper * (1 - (y - top)) + lower * (y - top)


def loop_align(input, rois, offset, size, scale, ratio, mode="avg", aligned=True, gamma=0.1):
    pooled = input.new_zeros(len(rois), input.shape[1], *size)
    for k, i, j in itertools.product(range(len(rois)), range(size[0]), range(size[1])):
        x1, y1, x2, y2 = (rois[k, 1:] * scale - 0.5 * aligned).tolist()
        width, height = (x2 - x1, y2 - y1) if aligned else (max(x2 - x1, 1), max(y2 - y1, 1))
        if offset is not None:
            x1, y1 = x1 + gamma * width * offset[k, 0, i, j], y1 + gamma * height * offset[k, 1, i, j]
        rows, columns = ratio or math.ceil(height / size[0]), ratio or math.ceil(width / size[1])
        ys = [y1 + (i + (n + 0.5) / rows) * height / size[0] for n in range(rows)]
        xs = [x1 + (j + (n + 0.5) / columns) * width / size[1] for n in range(columns)]
        if samples := [bilinear(input[int(rois[k, 0])], y, x) for y in ys for x in xs]:
            samples = torch.stack(samples)
            pooled[k, :, i, j] = samples.mean(0) if mode == "avg" else samples.max(0).values
    return pooled


def loop_pool(input, rois, size, scale):
    pooled = input.new_zeros(len(rois), input.shape[1], *size)
    for k, i, j in itertools.product(range(len(rois)), range(size[0]), range(size[1])):
        image, x1, y1, x2, y2 = rois[k].tolist()
        width, height = (x2 + 1 - x1) * scale / size[1], (y2 + 1 - y1) * scale / size[0]
        top, bottom = math.floor(y1 * scale + i * height), math.ceil(y1 * scale + (i + 1) * height)
        left, right = math.floor(x1 * scale + j * width), math.ceil(x1 * scale + (j + 1) * width)
        window = input[int(image), :, max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        if width > 0 and height > 0 and window.numel():
            pooled[k, :, i, j] = window.flatten(1).max(1).values
    return pooled


@pytest.fixture
def scene():
    """Maps of 9x11 at scale 0.5, with RoIs inside, across the border, outside and inverted."""
    input = torch.randn(2, 3, 9, 11, dtype=torch.float64, requires_grad=True)
    corners = [
        [2, 3, 17, 14],
        [-7, -5, 8, 6],
        [15, 11, 29, 25],
        [40, 40, 44, 47],
        [12, 10, 5, 2],
        [4, 4, 4, 4],
    ]
    corners = torch.tensor(corners) + torch.rand(6, 4, dtype=torch.float64)
    return input, torch.cat([torch.arange(6)[:, None] % 2, corners], dim=1)


def assert_same_with_gradients(actual, expected, inputs):
    upstream = torch.randn_like(expected)
    assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    gradients = [torch.autograd.grad(each, inputs, upstream) for each in (actual, expected)]
    assert_close(*gradients, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_is_the_loop(scene, mode, aligned, ratio):
    options = ((2, 3), 0.5, ratio, mode, aligned)
    assert_same_with_gradients(roi_align(*scene, *options), loop_align(*scene, None, *options), scene[0])


@pytest.mark.parametrize("ratio", [0, 2])
def test_deform_roi_pool_is_the_loop(scene, ratio):
    offset = torch.randn(6, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    actual = deform_roi_pool(*scene, offset, (2, 3), 0.5, ratio, 0.2)
    expected = loop_align(*scene, offset, (2, 3), 0.5, ratio, gamma=0.2)
    assert_same_with_gradients(actual, expected, [scene[0], offset])


def test_roi_pool_is_the_loop(scene):
    assert_same_with_gradients(roi_pool(*scene, (3, 2), 0.5), loop_pool(*scene, (3, 2), 0.5), scene[0])


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [-1, 0, 3])
def test_roi_align_is_torchvisions(aligned, ratio):
    input = torch.randn(3, 20, 40, 50, dtype=torch.float64, requires_grad=True)
    corners = torch.rand(30, 2, dtype=torch.float64) * 260 - 60
    rois = torch.cat([torch.randint(3, (30, 1)), corners, corners + torch.rand(30, 2) * 250], dim=1)
    expected = torchvision.ops.roi_align(input, rois, (5, 4), 0.25, ratio, aligned)
    assert_same_with_gradients(roi_align(input, rois, (5, 4), 0.25, ratio, "avg", aligned), expected, input)


def test_an_roi_far_larger_than_the_map_averages_in_its_empty_samples():
    input = torch.randn(1, 2, 6, 7, dtype=torch.float64)
    rois = torch.tensor([[0, -300.3, -200.1, 400.7, 500.2]], dtype=torch.float64)
    expected = torchvision.ops.roi_align(input, rois, 3, aligned=True)
    assert expected.abs().max() > 0
    assert_close(roi_align(input, rois, 3), expected)


def test_the_sample_count_of_float32_rois_is_computed_in_float32():
    input, rois = torch.randn(1, 1, 16, 16), torch.tensor([[0.0, 0, 0, 100, 100]])
    three_a_side = roi_align(input, rois, 7, 0.14, 3)
    assert_close(roi_align(input.double(), rois.double(), 7, 0.14).float(), three_a_side)
    assert_close(roi_align(input.double(), rois, 7, 0.14).float(), roi_align(input, rois, 7, 0.14, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_features_give_the_float32_result_rounded_once(dtype, autocast):
    input = torch.randn(1, 5, 40, 600).to(dtype)
    rois, offset = torch.tensor([[0, 513.3, 1.7, 590.1, 33.2]]), torch.randn(1, 2, 7, 7)
    calls = [
        lambda x: roi_align(x, rois, 7),
        lambda x: deform_roi_pool(x, rois, offset, 7),
        lambda x: roi_pool(x, rois, 7),
    ]
    for call in calls:
        with torch.autocast("cpu", dtype, enabled=autocast):
            actual = call(input)
        assert_close(actual, call(input.float()).to(dtype), rtol=0, atol=0)


def test_a_nan_offset_spoils_its_own_bin_alone():
    input, rois = torch.randn(1, 2, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]])
    offset = torch.zeros(1, 2, 2, 2)
    expected = deform_roi_pool(input, rois, offset, 2)
    offset[0, 1, 0, 1] = expected[0, :, 0, 1] = math.nan
    assert_close(deform_roi_pool(input, rois, offset, 2), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [1, 2, 3, 4])
def test_a_corner_that_is_not_finite_spoils_its_own_row_alone(value, column):
    input, rois = torch.randn(1, 2, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]] * 2)
    rois[0, column] = value
    unaligned_max = roi_align(input, rois, 2, pool_mode="max", aligned=False)
    for pooled in (roi_align(input, rois, 2), unaligned_max, roi_pool(input, rois, 2)):
        assert pooled[0].isnan().all() and pooled[1].isfinite().all()


def test_max_of_an_roi_with_no_size_is_zero():
    pooled = roi_align(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 2, 2, 2, 2]]), 2, pool_mode="max")
    assert_close(pooled, torch.zeros(1, 1, 2, 2))


@pytest.mark.parametrize("index", [-1, 2, math.nan, 1e30])
@pytest.mark.parametrize("count", [3, 40])
def test_a_bad_batch_index_names_its_row(index, count):
    rois = torch.ones(count, 5)
    rois[2, 0] = index
    with pytest.raises(ValueError, match=r"rois row 2 has batch index .* 2 images"):
        roi_align(torch.zeros(2, 1, 4, 4), rois, 2)


def test_options_in_any_ordinary_form(scene):
    expected = roi_align(*scene, (2, 2), 1.0, 2, "max", True)
    assert_close(roi_align(*scene, [2, 2], 1, 2.0, "MAX", 1), expected)
    assert_close(roi_align(*scene, torch.tensor([2, 2]).numpy(), torch.tensor(1.0), 2, "Max"), expected)


def test_the_result_has_the_memory_format_of_the_input(scene):
    input, rois = scene
    assert roi_align(input, rois, 3).is_contiguous()
    pooled = roi_align(input.contiguous(memory_format=torch.channels_last), rois, 3)
    assert pooled.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("pack", [mmops.ops.DeformRoIPoolPack, mmops.ops.ModulatedDeformRoIPoolPack])
class TestPacks:
    def test_a_new_one_is_plain_pooling(self, pack, scene):
        share = 1 if pack is mmops.ops.DeformRoIPoolPack else 0.5
        assert_close(pack((2, 3), 3, 8, 0.5).double()(*scene), share * roi_align(*scene, (2, 3), 0.5))

    def test_it_has_the_keys_of_mmcv(self, pack):
        layers = ["offset_fc.0", "offset_fc.2", "offset_fc.4"]
        layers += ["mask_fc.0", "mask_fc.2"] * (pack is mmops.ops.ModulatedDeformRoIPoolPack)
        assert list(pack(2, 3, 8).state_dict()) == [f"{a}.{b}" for a in layers for b in ("weight", "bias")]

    @pytest.mark.parametrize("images", [0, 2])
    def test_with_no_rois_every_parameter_gets_a_zero_gradient(self, pack, images):
        module, input = pack(2, 3, 8), torch.randn(images, 3, 5, 5, requires_grad=True)
        pooled = module(input, torch.empty(0, 5))
        pooled.sum().backward()
        assert pooled.shape == (0, 3, 2, 2)
        for each in (input, *module.parameters()):
            assert_close(each.grad, torch.zeros_like(each))

    def test_other_channels_are_refused(self, pack):
        with pytest.raises(ValueError, match=r"input must have shape \(N, 3, H, W\), got \(1, 4, 5, 5\)"):
            pack(2, 3, 8)(torch.zeros(1, 4, 5, 5), torch.zeros(1, 5))


def test_roi_align_takes_mmcvs_older_keywords():
    assert repr(RoIAlign(out_size=3, sample_num=2)) == repr(RoIAlign(3, sampling_ratio=2))
