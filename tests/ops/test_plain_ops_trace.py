"""The ops that are plain torch trace whole, with dynamic sizes."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from mmops import ops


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
