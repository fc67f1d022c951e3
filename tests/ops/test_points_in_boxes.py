"""Points in boxes, and the two poolings of a box's points, against Shapely and plain loops."""

import math

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

from mmops.ops import (
    RoIAwarePool3d,
    RoIPointPool3d,
    points_in_boxes_all,
    points_in_boxes_cpu,
    points_in_boxes_part,
)
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")


def inside_by_shapely(points, boxes):
    x, y, z = points.double().numpy().T
    columns = []
    for cx, cy, bottom, dx, dy, dz, yaw in boxes.tolist():
        outline = affinity.rotate(shapely.box(-dx / 2, -dy / 2, dx / 2, dy / 2), yaw, use_radians=True)
        within = shapely.contains_xy(affinity.translate(outline, cx, cy), x, y)
        columns.append(within & (z >= bottom) & (z <= bottom + dz))
    return torch.tensor(np.stack(columns, 1))


def scene(count, boxes, reach=6.0):
    points = (torch.rand(count, 3) * 2 - 1) * torch.tensor([reach, reach, 2])
    low, high = torch.tensor([[-reach, -reach, -2, 1, 1, 1, -7], [reach, reach, 0, 6, 4, 3, 7]])
    return points, low + torch.rand(boxes, 7) * (high - low)


def spoiled(kind, points, boxes):
    """Return scenes that defeat a grid."""
    if kind == "equal points":
        points[:] = boxes[3, :3] + 0.25
    elif kind == "a line":
        points[:, 1:] = boxes[3, 1:3] + 0.25
    elif kind == "far points":
        points[0], points[1, 0], points[2, 1] = 1e30, -math.inf, math.nan
    elif kind == "a far box and a vast one":
        boxes[0, :2], boxes[-1, 3:5] = 1e6, 1e20
    elif kind == "far from the origin":
        points[:, :2] += 5e4
        boxes[:, :2] += 5e4
    return points, boxes


@pytest.mark.parametrize(
    "kind",
    ["plain", "equal points", "a line", "far points", "a far box and a vast one", "far from the origin"],
)
def test_points_in_boxes_against_shapely(kind):
    scenes = [spoiled(kind, *scene(9000, 20, reach=15)) for _ in range(2)]
    points, boxes = (torch.stack(each) for each in zip(*scenes, strict=True))
    inside = torch.stack([inside_by_shapely(*each) for each in scenes])
    assert inside.any()
    assert_close(points_in_boxes_all(points, boxes), inside.int())
    assert_close(points_in_boxes_cpu(points.double(), boxes), inside.int())
    assert_close(points_in_boxes_part(points, boxes), inside.int().argmax(2).where(inside.any(2), -1).int())


def test_the_bottom_and_the_top_are_inside_whatever_their_rounding():
    _, boxes = scene(0, 200)
    bottoms = boxes[:, :3]
    tops = torch.cat([boxes[:, :2], boxes[:, 2:3] + boxes[:, 5:6]], dim=1)
    assert points_in_boxes_all(torch.stack([bottoms, tops], dim=1), boxes[:, None]).all()


def pooled_by_loop(boxes, points, features, out_size, limit, mode):
    pooled = features.new_zeros(len(boxes), *out_size, features.shape[1])
    for at, (box, inside) in enumerate(zip(boxes.tolist(), inside_by_shapely(points, boxes).T, strict=True)):
        members = {}
        for point in inside.nonzero()[:, 0].tolist():
            x, y, z = points[point].tolist()
            local = complex(x - box[0], y - box[1]) / complex(math.cos(box[6]), math.sin(box[6]))
            shares = local.real / box[3] + 0.5, local.imag / box[4] + 0.5, (z - box[2]) / box[5]
            cell = tuple(int(share * size) for share, size in zip(shares, out_size, strict=True))
            members.setdefault(cell, []).append(point)
        for cell, rows in members.items():
            taken = features[rows[:limit]]
            pooled[at][cell] = taken.max(0).values if mode == "max" else taken.mean(0)
    return pooled


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(
    ("count", "channels", "out_size", "limit"),
    [(300, 1, (4, 3, 2), 127), (900, 19, (2, 1, 2), 3), (5000, 4, (1, 2, 1), 9999)],
)
def test_roi_aware_pooling_against_a_loop(mode, count, channels, out_size, limit):
    points, boxes = scene(count, 7, reach=4)
    features = torch.randint(-5, 0, (count, channels)).float().requires_grad_()
    actual = RoIAwarePool3d(out_size, limit + 1, mode)(boxes, points, features)
    expected = pooled_by_loop(boxes, points, features, out_size, limit, mode)
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, features, upstream) for each in (actual, expected)))


def test_roi_aware_pooling_has_no_limit_of_256_cells():
    box, point = torch.tensor([[150.0, 0, 0, 300, 1, 1, 0]]), torch.tensor([[280.5, 0, 0.5]])
    assert RoIAwarePool3d((300, 1, 1))(box, point, torch.ones(1, 1)).nonzero().tolist() == [[0, 280, 0, 0, 0]]


@pytest.mark.parametrize(("count", "samples"), [(40, 512), (400, 7), (9000, 300)])
def test_roi_point_pooling_against_a_loop(count, samples):
    points, boxes = (torch.stack(each) for each in zip(scene(count, 9), scene(count, 9), strict=True))
    boxes[1, 4, 2] = 50
    features = torch.randn(2, count, 21)
    pooled, is_empty = RoIPointPool3d(samples)(points, features, boxes)
    for cloud in range(2):
        rows = torch.cat([points[cloud], features[cloud]], dim=1)
        for box, inside in enumerate(inside_by_shapely(points[cloud], boxes[cloud]).T):
            expected = rows[inside].repeat(samples, 1)[:samples] if inside.any() else torch.zeros(samples, 24)
            assert torch.equal(pooled[cloud, box], expected)
            assert is_empty[cloud, box] == (not inside.any())


def test_sliced_columns():
    points, boxes = scene(300, 5)
    wide = torch.cat([points, torch.randn(300, 3)], dim=1)
    for call in (
        lambda points, features: points_in_boxes_part(points[None], boxes[None]),
        lambda points, features: RoIAwarePool3d(2)(boxes, points, features),
        lambda points, features: RoIPointPool3d()(points[None], features[None], boxes[None]),
    ):
        assert_close(call(wide[:, :3], wide[:, 3:5]), call(points, wide[:, 3:5].contiguous()), rtol=0, atol=0)
