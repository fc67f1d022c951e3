import math

import pytest
import shapely
import torch
from shapely import affinity

from mmops.ops import (
    boxes_iou3d,
    boxes_iou_bev,
    boxes_overlap_bev,
    nms3d,
    nms3d_normal,
    nms_bev,
    nms_normal_bev,
)
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")

CUBE = [0.0, 0, 0, 1, 1, 1, 0]


def random_boxes(count):
    low, high = torch.tensor([[-3, -3, -1, 1, 0.5, 0.5, -7], [3, 3, 1, 5, 3, 3, 7]])
    return low + torch.rand(count, 7) * (high - low)


def footprint(box):
    x, y, _, dx, dy, _, yaw = box
    return affinity.rotate(shapely.box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2), yaw, use_radians=True)


def shared_area(a, b):
    return footprint(a).intersection(footprint(b)).area


def flat_iou(a, b):
    return shared_area(a, b) / footprint(a).union(footprint(b)).area


def volume_iou(a, b):
    height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    shared = shared_area(a, b) * max(height, 0)
    return shared / (math.prod(a[3:6]) + math.prod(b[3:6]) - shared)


def table(measure, first, second):
    return torch.tensor([[measure(a, b) for b in second.tolist()] for a in first.tolist()])


def kept_by_loop(boxes, scores, threshold):
    boxes, kept = boxes.tolist(), []
    for at in scores.argsort(descending=True, stable=True).tolist():
        if all(flat_iou(boxes[at], boxes[other]) <= threshold for other in kept):
            kept.append(at)
    return kept


def as_corners(boxes):
    return torch.cat(
        [boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2, boxes[:, 6:]], dim=1
    )


def test_overlaps_against_shapely():
    first, second = random_boxes(9), random_boxes(14)
    assert_close(boxes_overlap_bev(first, second), table(shared_area, first, second))
    assert_close(boxes_iou3d(first, second), table(volume_iou, first, second))
    with pytest.deprecated_call(match="boxes_iou_bev .*box_iou_rotated"):
        assert_close(boxes_iou_bev(as_corners(first), as_corners(second)), table(flat_iou, first, second))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_overlaps_keep_the_dtype_and_round_once(dtype):
    boxes = (random_boxes(8) * torch.tensor([50] * 6 + [1])).to(dtype)  # The volumes are past float16.
    assert_close(boxes_iou3d(boxes, boxes), table(volume_iou, boxes, boxes).to(dtype))


def test_suppression_against_shapely():
    boxes, scores = random_boxes(40), torch.randint(9, (40,)).float()
    boxes[:, 2] = torch.arange(40) * 10  # Height never counts.
    unturned = boxes * torch.tensor([1] * 6 + [0])
    assert nms3d(boxes, scores, 0.2).tolist() == kept_by_loop(boxes, scores, 0.2)
    assert nms3d_normal(boxes, scores, 0.2).tolist() == kept_by_loop(unturned, scores, 0.2)
    with pytest.deprecated_call(match="nms_normal_bev"):
        assert nms_normal_bev(as_corners(boxes), scores, 0.2).tolist() == kept_by_loop(unturned, scores, 0.2)
    kept, best = kept_by_loop(boxes, scores, 0.2), scores.argsort(descending=True, stable=True)[:9].tolist()
    with pytest.deprecated_call(match="nms_bev"):
        assert nms_bev(as_corners(boxes), scores, 0.2).tolist() == kept
        assert nms_bev(as_corners(boxes), scores, 0.2, 9).tolist() == [at for at in kept if at in best]
        assert nms_bev(as_corners(boxes), scores, 0.2, None, 3).tolist() == kept[:3]


@pytest.mark.parametrize("scale", [1, 1e-3, 1e3])
def test_small_cubes_a_little_apart(scale):
    first, second = (
        torch.tensor([[0, 0, 0, 0.1, 0.1, 0.1, 0], [0.009, 0, 0, 0.1, 0.1, 0.1, 0]])[:, None] * scale
    )
    assert boxes_iou3d(first, second).item() == pytest.approx(0.091 / 0.109, rel=1e-5)


@pytest.mark.parametrize("sides", [[-1, 1, 1], [-1, -1, 1], [1, 1, -1], [-1, 1, -1], [1, 0, 1], [0, 0, 0]])
def test_a_side_that_is_not_positive_overlaps_nothing(sides):
    boxes = torch.tensor([[0, 0, 0, *sides, 0], CUBE])
    assert boxes_iou3d(boxes, boxes).tolist() == [[0, 0], [0, 1]]
    if min(sides[:2]) <= 0:
        assert boxes_overlap_bev(boxes, boxes).tolist() == [[0, 0], [0, 1]]
        assert (
            nms3d(boxes, torch.ones(2), 0).tolist()
            == nms3d_normal(boxes, torch.ones(2), 0).tolist()
            == [0, 1]
        )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", range(7))
def test_a_box_that_is_not_finite_gives_nan_and_leaves_the_rest(column, value):
    boxes = torch.tensor([CUBE, CUBE])
    boxes[0, column] = value
    assert_close(boxes_iou3d(boxes, boxes), torch.tensor([[math.nan, math.nan], [math.nan, 1]]))


def test_no_boxes_and_wrong_columns():
    boxes = random_boxes(3)
    assert boxes_iou3d(boxes[:0], boxes).shape == (0, 3)
    assert boxes_overlap_bev(boxes, boxes[:0]).shape == (3, 0)
    assert (
        nms3d(boxes[:0], torch.ones(0), 0.5).tolist()
        == nms3d_normal(boxes[:0], torch.ones(0), 0.5).tolist()
        == []
    )
    with pytest.raises(ValueError, match=r"boxes_b must have shape \(M, 7\), got \(3, 6\)"):
        boxes_iou3d(boxes, boxes[:, :6])
    with pytest.raises(ValueError, match=r"boxes must have shape \(N, 7\), got \(3, 5\)"):
        nms3d(boxes[:, :5], torch.ones(3), 0.5)
