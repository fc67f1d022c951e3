"""The Triton kernels for rotated boxes and quadrilaterals, on the cases that are too many for samples."""

import pytest
import torch

import mmops
from mmops.backends.cuda import INTERPRETED
from mmops.ops import batched_nms, box_iou_quadri, box_iou_rotated, diff_iou_rotated_2d
from tests.cuda.device import on_cuda
from tests.ops import polygons


@pytest.mark.parametrize(
    "op", ["box_iou_rotated", "nms_rotated", "diff_iou_rotated_2d", "box_iou_quadri", "nms_quadri"]
)
def test_clipping_does_not_spill(op):
    """These kernels read float64 shapes for boxes of any dtype, which exempts them from the common test."""
    compiler = pytest.importorskip("tests.cuda.compiler")
    if INTERPRETED:
        pytest.skip("TRITON_INTERPRET replaces the compiler")
    variants = {(each.function, each.switches): each for each in compiler.sample_variants(op)[::-1]}
    # The preparation has the table of CUDA's sine on its stack.
    clipping = [each for each in variants.values() if each.function.__name__ != "_prepare"]
    assert clipping
    for variant in clipping:
        used = compiler.resources(variant.compile(80))
        assert used["STACK"] + used["LOCAL"] == 0, f"{variant} spills: {used}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@on_cuda
def test_box_iou_rotated_equals_shapely(device, dtype):
    first, second = polygons.draw_all(56, dtype)
    for *pair, mode in ((first, second, "iou"), (second, first, "iou"), (first, second, "iof")):
        result = box_iou_rotated(*(each.to(device) for each in pair), mode, aligned=True).cpu()
        assert result.min() >= 0 and result.max() <= 1
        torch.testing.assert_close(result.double(), polygons.shapely_overlaps(*pair, mode), rtol=0, atol=1e-5)


@on_cuda
def test_box_iou_quadri_equals_shapely(device):
    first, second = map(polygons.as_quadrilaterals, polygons.draw_all(56, torch.float64))
    for *pair, mode in ((first, second, "iou"), (second, first, "iou"), (first, second, "iof")):
        result = box_iou_quadri(*(each.to(device) for each in pair), mode, aligned=True).cpu()
        torch.testing.assert_close(result, polygons.shapely_overlaps(*pair, mode), rtol=0, atol=1e-6)


@on_cuda
def test_box_iou_quadri_equals_reference_for_any_four_corners(device):
    """On a coarse grid, many are crossed, not convex, or have corners on one line."""
    torch.manual_seed(0)
    corners = torch.cat([torch.randint(4, (60, 8)).float(), torch.rand(30, 8) * 3])
    first, second = polygons.with_hostile_values(corners[::2]), corners[1::2]
    actual = box_iou_quadri(first.to(device), second.to(device)).cpu()
    with mmops.use_backend("reference"):
        torch.testing.assert_close(actual, box_iou_quadri(first, second), rtol=0, atol=1e-6, equal_nan=True)


@on_cuda
def test_diff_iou_rotated_equals_reference_with_hostile_values(device):
    hard, plain = polygons.draw_all(20), polygons.draw("anywhere", 200)
    boxes = [torch.cat([hard[n], polygons.with_hostile_values(plain[n], n)])[None] for n in (0, 1)]

    def run(device):
        inputs = [each.to(device).requires_grad_() for each in boxes]
        iou = diff_iou_rotated_2d(*inputs)
        return iou.cpu(), torch.cat(torch.autograd.grad(iou.sum(), inputs), dim=2).cpu()

    iou, gradients = run(device)
    with mmops.use_backend("reference"):
        expected_iou, expected = run("cpu")
    torch.testing.assert_close(iou, expected_iou, rtol=0, atol=1e-5, equal_nan=True)
    scale = expected.abs().amax(2, keepdim=True).nan_to_num(1) + 1e-6
    torch.testing.assert_close(gradients / scale, expected / scale, rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kind", ["nms_rotated", "nms_quadri"])
@on_cuda
def test_nms_equals_reference_with_hostile_values(device, kind):
    boxes = polygons.draw("anywhere", 100)[0]
    boxes = polygons.with_hostile_values(
        boxes if kind == "nms_rotated" else polygons.as_quadrilaterals(boxes)
    )
    args = boxes, torch.arange(100.0) % 7, torch.arange(100) % 2
    config = {"type": kind, "iou_threshold": 0.3, "max_num": 50}
    kept = batched_nms(*(each.to(device) for each in args), config)[1]
    with mmops.use_backend("reference"):
        assert kept.tolist() == batched_nms(*args, config)[1].tolist()
