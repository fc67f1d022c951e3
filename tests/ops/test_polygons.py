import math

import pytest
import torch

from mmops.ops import convex_giou, diff_iou_rotated_2d, points_in_polygons
from mmops.ops.diff_iou_rotated import box2corners, oriented_box_intersection_2d
from tests.ops import point_sets, polygon_checks, polygons


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("check", polygon_checks.CHECKS)
def test_on_the_host(host_backend, check, dtype):
    check("cpu", dtype, 150)


def test_points_in_polygons_fills_more_than_two_million_pairs(host_backend):
    squares = torch.tensor([0.0, 0, 1, 0, 1, 1, 0, 1]).repeat(1025, 1)
    assert points_in_polygons(torch.full((2049, 2), 0.5), squares).all()


def test_the_results_of_convex_giou_can_be_written_to(host_backend):
    pointsets, quads = point_sets.draw(4, torch.float32)
    giou, grad = convex_giou(pointsets.requires_grad_(), quads)
    assert not giou.requires_grad and not grad.requires_grad
    before = giou.clone()
    grad[giou < 0] = 1e-6
    assert torch.equal(giou, before)


def test_box2corners_order_and_gradient():
    boxes = torch.tensor([[[10, 20, 4, 2, 0], [10, 20, 4, 2, math.pi / 2]]], dtype=torch.float64)
    expected = [[[12, 21], [8, 21], [8, 19], [12, 19]], [[9, 22], [9, 18], [11, 18], [11, 22]]]
    torch.testing.assert_close(box2corners(boxes), boxes.new_tensor([expected]))
    assert box2corners(boxes.half()).dtype == torch.float16
    assert box2corners(boxes[:, :0]).shape == (1, 0, 4, 2)
    assert torch.autograd.gradcheck(box2corners, boxes.requires_grad_())
    with pytest.raises(ValueError, match=r"box must have shape \(B, N, 5\), got \(2, 5\)"):
        box2corners(boxes[0])


def test_an_iou_from_the_parts_is_that_of_diff_iou_rotated(host_backend):
    boxes = [each[None].requires_grad_() for each in polygons.draw("anywhere", 100, torch.float64)]
    shared, _ = oriented_box_intersection_2d(*map(box2corners, boxes))
    ious = shared / (sum(each[..., 2] * each[..., 3] for each in boxes) - shared), diff_iou_rotated_2d(*boxes)
    torch.testing.assert_close(*[(iou, torch.autograd.grad(iou.sum(), boxes)) for iou in ious])
