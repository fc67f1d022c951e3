"""The ops that are plain torch trace whole, with dynamic sizes, and take tagged tensors."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from mmops import ops
from mmops.layout import LayoutTensor


def sample_in_rois(x, rois, points):
    points = ops.rel_roi_point_to_rel_img_point(rois, points, x, 0.5)
    return ops.point_sample(x[:1], points[None])


CASES = {
    "CornerPool": (lambda: ops.CornerPool("top"), lambda x: (x,)),
    "CrissCrossAttention": (lambda: ops.CrissCrossAttention(9), lambda x: (x,)),
    "PSAMask": (lambda: ops.PSAMask("distribute", 3), lambda x: (x,)),
    "SyncBatchNorm": (lambda: ops.SyncBatchNorm(9), lambda x: (x,)),
    "SumCell": (lambda: ops.SumCell(9, 4), lambda x: (x, torch.randn(len(x), 9, 2, 3))),
    "SimpleRoIAlign": (lambda: ops.SimpleRoIAlign(2, 4.0), lambda x: (x, torch.rand(x.shape[2] + 9, 5))),
    "point_sample": (lambda: sample_in_rois, lambda x: (x, torch.rand(10, 5) * 8, torch.rand(10, 3, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_compiles_without_a_break_and_pickles(name):
    torch.manual_seed(0)
    build, arguments = CASES[name]
    op = build()
    compiled = torch.compile(pickle.loads(pickle.dumps(op)), backend="eager", fullgraph=True, dynamic=True)
    for shape in [(2, 9, 6, 7), (4, 9, 8, 11)]:
        x = torch.randn(shape, requires_grad=True)
        given = arguments(x)
        actual, expected = compiled(*given), op(*given)
        grad = torch.randn_like(expected)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, x, grad), torch.autograd.grad(expected, x, grad))


@pytest.mark.parametrize("name", [name for name in CASES if name != "point_sample"])
def test_a_tagged_map_comes_back_in_its_own_order(name):
    build, arguments = CASES[name]
    op, (x, *others) = build(), arguments(torch.randn(2, 9, 6, 7))
    result = op(LayoutTensor(x.movedim(1, 3), "NHWC"), *others)
    assert result.layout == "NHWC"
    assert_close(result.data, op(x, *others).movedim(1, 3))


def test_points_are_sampled_from_a_tagged_map():
    x, rois, points = torch.randn(2, 9, 6, 7), torch.rand(2, 4) * 6, torch.rand(2, 3, 2)
    tagged = LayoutTensor(x.movedim(1, 3), "NHWC")
    on_map = ops.rel_roi_point_to_rel_img_point(rois, points, x)
    assert_close(ops.rel_roi_point_to_rel_img_point(rois, points, tagged).data, on_map)
    grid = on_map.unsqueeze(1)
    result = ops.point_sample(tagged, grid)
    assert_close(result.data.movedim(result.layout.find("C"), 1), ops.point_sample(x, grid))
