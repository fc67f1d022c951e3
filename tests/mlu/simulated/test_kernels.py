import random
from math import inf, nan

import pytest
import torch
import torchvision

import mmops
from mmops.backends.mlu import _vendor
from mmops.backends.mlu import nms as nms_kernels
from mmops.backends.mlu._pooling import windows
from mmops.ops import batched_nms, deform_roi_pool, nms, roi_align
from mmops.testing import assert_close
from tests.ops.random_deform_conv import check_random_call

MLU = torch.device("mlu:1")


@pytest.fixture(params=["vendor's kernels", "own kernels"])
def either_kernels(request, monkeypatch):
    if request.param == "own kernels":
        monkeypatch.setattr(_vendor, "has_kernel", lambda name: False)


def pooled(function, backend, device, *args):
    """Return the result, and the gradients of the input and of an offset."""
    args = [each.detach().to(device) if torch.is_tensor(each) else each for each in args]
    leaves = [each.requires_grad_() for each in args if torch.is_tensor(each) and each.dim() == 4]
    with mmops.use_backend(backend):
        result = function(*args)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).half().to(result)
    return result, torch.autograd.grad(result, leaves, upstream)


def draw_rois(count, images, side):
    corner = torch.rand(count, 2) * side * 1.2 - side * 0.2
    size = torch.rand(count, 2) ** 2 * side
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + size], dim=1)


@pytest.mark.parametrize("ratio", [0, 3])
@pytest.mark.parametrize(
    ("shape", "count", "size"),
    [((2, 300, 12, 10), 40, (7, 5)), ((1, 130, 50, 60), 4, (1, 2))],
    ids=["many RoIs", "large windows"],
)
def test_roi_align_agrees_with_torchvision(shape, count, size, ratio, monkeypatch):
    monkeypatch.setattr(_vendor, "has_kernel", lambda name: False)
    torch.manual_seed(0)
    input, rois = torch.randn(shape), draw_rois(count, shape[0], shape[3])
    rois[0, 1:] = torch.tensor([0.3, 0.6, shape[3] - 0.2, shape[2] - 0.1])
    expected = pooled(torchvision.ops.roi_align, "reference", "cpu", input, rois, size, 1.0, ratio, True)
    assert_close(pooled(roi_align, "mlu", MLU, input, rois, size, 1.0, ratio), expected)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_rois_on_the_map_agree_with_the_reference(dtype, aligned, either_kernels):
    torch.manual_seed(0)
    input, rois = torch.randn(2, 5, 30, 30).to(dtype), draw_rois(20, 2, 3000)
    rois[:, 1:] = rois[:, 1:].clamp(0, 2900)  # As a detector clips them. Some are left with no area.
    args = (rois, (3, 2), 0.01, 0, "avg", aligned)
    expected = pooled(roi_align, "reference", "cpu", input.double(), *args)
    assert_close(pooled(roi_align, "mlu", MLU, input, *args), expected, check_dtype=False)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_convolutions_agree_with_the_reference(seed):
    with mmops.use_backend("mlu"):
        check_random_call(seed, MLU, widths=[1, 3], longest_side=5, dtypes=[torch.float32])


@pytest.mark.parametrize("seed", range(40))
def test_drawn_pooling_agrees_with_the_reference(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    if seed % 4 == 0:  # So little memory that everything takes several chunks.
        monkeypatch.setattr(windows, "CHUNK_ELEMENTS", 8000)
    shape = (draw.randint(1, 3), draw.choice([1, 3, 129]), draw.randint(1, 12), draw.randint(1, 12))
    input = torch.randn(shape).to(draw.choice([torch.float32, torch.float16]))
    rois, size = draw_rois(draw.randint(1, 6), shape[0], 14), (draw.randint(1, 4), draw.randint(1, 4))
    offset = torch.randn(len(rois), 2, *size)
    for target in (rois[:, 1:], offset):
        for _ in range(draw.choice([0, 0, 2])):
            at = tuple(draw.randrange(each) for each in target.shape)
            target[at] = draw.choice([nan, inf, -inf, 1e30, -1e30, 0, -7, 500])
    options = (size, draw.choice([1.0, 0.5, 0.3]), draw.choice([0, 0, 1, 2, 5]))
    for function, args in (
        (deform_roi_pool, (rois, offset, *options, draw.choice([0.1, -0.4]))),
        (roi_align, (rois, *options, "avg", draw.random() < 0.5)),
    ):
        expected = pooled(function, "reference", "cpu", input.double(), *args)
        assert_close(pooled(function, "mlu", MLU, input, *args), expected, check_dtype=False)


@pytest.mark.parametrize("ratio", [0, 2])
def test_a_nan_pixel_reaches_only_the_bins_that_read_it(ratio):
    input = torch.ones(1, 1, 20, 20)
    input[0, 0, 0, 0] = input[0, 0, 19, 19] = input[0, 0, 8, 8] = nan
    rois = torch.tensor([[0, 5.4, 5.4, 7.1, 7.1], [0, 10.9, 10.9, 12.6, 12.6], [0, -9, -9, -7.3, -7.3]])
    expected = pooled(roi_align, "reference", "cpu", input, rois, 1, 1.0, ratio)
    assert expected[0].flatten().tolist() == pytest.approx([1, 1, 0])
    assert_close(pooled(roi_align, "mlu", MLU, input, rois, 1, 1.0, ratio), expected)


@pytest.mark.parametrize(
    ("count", "field", "max_num"), [(1, 9, -1), (129, 40, -1), (700, 90, 150), (3000, 900, -1)]
)
def test_nms_agrees_with_torchvision(count, field, max_num, either_kernels, monkeypatch):
    monkeypatch.setattr(nms_kernels, "PANEL", 500)
    monkeypatch.setattr(nms_kernels, "CHUNK_ELEMENTS", 2**19)
    torch.manual_seed(count)
    corner = torch.rand(count, 2) * field
    boxes, scores = (
        torch.cat([corner, corner + 5 + torch.rand(count, 2) * 20], 1),
        torch.randperm(count) / count,
    )
    labels, most = torch.randint(3, (count,)), slice(max_num if max_num > 0 else None)
    with mmops.use_backend("mlu"):
        _, kept = nms(boxes.to(MLU), scores.to(MLU), 0.3, max_num=max_num)
        config = {"iou_threshold": 0.3, "max_num": max_num}
        _, by_class = batched_nms(boxes.to(MLU), scores.to(MLU), (labels << 32).to(MLU), config)
    assert kept.device == MLU
    assert_close(kept, torchvision.ops.nms(boxes, scores, 0.3)[most])
    assert_close(by_class, torchvision.ops.batched_nms(boxes, scores, labels, 0.3)[most])


def test_nms_settles_a_chain_across_panels(either_kernels, monkeypatch):
    monkeypatch.setattr(nms_kernels, "PANEL", 125)
    left = torch.arange(300.0)[:, None] * 2
    boxes = left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 9, 9])
    _, kept = nms(boxes.to(MLU), -left[:, 0].to(MLU), 0.5)
    assert kept.tolist() == list(range(0, 300, 2))
