"""What the polygon ops must do on every backend. Each check takes a device, and how much to draw."""

import functools

import cv2
import numpy as np
import shapely
import torch

from mmops.ops import convex_giou, convex_iou, min_area_polygons, points_in_polygons
from mmops.ops.diff_iou_rotated import box2corners, oriented_box_intersection_2d
from mmops.testing.samples._polygons import nine
from tests.ops import point_sets, polygons

close = functools.partial(
    torch.testing.assert_close, rtol=0, atol=1e-6, check_dtype=False, check_device=False
)


def convex_iou_equals_shapely(device, dtype, count):
    pointsets, quads = point_sets.draw(count, dtype)
    for sets, polygon in zip(pointsets.split(count), quads.split(count), strict=True):
        result = convex_iou(sets.to(device), polygon.to(device))
        assert result.min() >= 0 and result.max() <= 1
        close(result.diagonal(), point_sets.shapely_ious(sets, polygon)[0])
        close(result[:, 1], point_sets.shapely_ious(sets, polygon[1].expand_as(polygon))[0])


def convex_giou_equals_shapely(device, dtype, count):
    pointsets, quads = point_sets.draw(count, dtype)
    giou, grad = convex_giou(pointsets.to(device), quads.to(device))
    close(giou, point_sets.shapely_ious(pointsets, quads)[1])
    # The quadrilaterals are several units wide, so a point that moves by 1 changes little.
    assert grad.isfinite().all() and grad.abs().max() < 2


def convex_giou_has_shapelys_derivative(device, dtype, count):
    """A short step passes few kinks, but is lost in the rounding of a far-off point."""
    for kind, step in (
        (point_sets.scattered, 1e-6),
        (point_sets.on_a_circle, 1e-6),
        (point_sets.one_far_off, 1e-4),
    ):
        pointsets, quads = point_sets.draw(count, dtype, [kind])
        grad = convex_giou(pointsets.to(device), quads.to(device))[1].cpu()
        move = step * torch.randn(pointsets.shape, dtype=torch.float64)
        ahead, behind = (point_sets.shapely_ious(pointsets + each, quads)[1] for each in (move, -move))
        close((grad * move).sum(1) / step, (ahead - behind) / (2 * step))


def min_area_polygons_holds_the_points_in_opencvs_area(device, dtype, count):
    pointsets, _ = point_sets.draw(count, dtype)
    points, corners = (
        point_sets.as_points(pointsets),
        point_sets.as_points(min_area_polygons(pointsets.to(device))),
    )
    rounding = 8 * torch.finfo(dtype).eps * np.abs(points).max((1, 2))
    assert (
        shapely.distance(point_sets.hulls(corners)[:, None], shapely.points(points)).max(1) <= rounding
    ).all()
    u, v = corners[:, 0] - corners[:, 1], corners[:, 2] - corners[:, 1]
    w, h = np.hypot(*u.T), np.hypot(*v.T)
    assert (np.abs(corners[:, 1] + u + v - corners[:, 3]).max(1) <= rounding).all()
    assert (np.abs((u * v).sum(1)) <= rounding * (w + h)).all()
    assert (np.column_stack([u, -v[:, 0], v[:, 1]]).min(1) >= -rounding).all()
    # OpenCV computes in float32, and may miss the smallest rectangle of a thin set.
    centred = (points - np.median(points, 1, keepdims=True)).astype(np.float32)
    theirs = np.array([np.prod(cv2.minAreaRect(each)[1]) for each in centred])
    assert (np.abs(w * h - theirs) <= rounding * (w + h) + 1e-6 * (w + h) ** 2).all()


def points_in_polygons_equals_shapely(device, dtype, count):
    """Whole points meet whole corners and the sides between them. Random corners often make sides cross."""
    rng = np.random.default_rng(0)
    for place in (0, 1e4):
        quads = np.concatenate([point_sets.quadrilaterals(rng, count), rng.integers(-6, 7, (count, 4, 2))])
        points = np.concatenate([rng.normal(0, 6, (count, 2)), rng.integers(-6, 7, (2 * count, 2))])
        points, quads = (
            torch.from_numpy(each + place).flatten(1).to(device, dtype) for each in (points, quads)
        )
        x, y = point_sets.as_points(points).transpose(2, 0, 1)
        expected = shapely.contains_xy(shapely.polygons(point_sets.as_points(quads)), x, y)
        close(points_in_polygons(points, quads), torch.from_numpy(expected).float())


def box_intersection_equals_shapely(device, dtype, count):
    boxes = [box2corners(each[None]).to(dtype) for each in polygons.draw_all(count, torch.float64)]
    # Rounding may leave a sliver's corners no longer convex.
    shapes = [shapely.polygons(each[0].double().numpy()) for each in boxes]
    convex = [shapely.equals(each, shapely.convex_hull(each)) & (shapely.area(each) > 0) for each in shapes]
    first, second = (each[:, convex[0] & convex[1]] for each in boxes)
    for one, other in ((first, second), (second.flip(2), first)):
        leaves = [each.to(device, copy=True).requires_grad_() for each in (one, other)]
        area, vertices = oriented_box_intersection_2d(*leaves)
        sizes = [
            shapely.area(shapely.polygons((each.double() - each[:, :, :1])[0].numpy()))
            for each in (one, other)
        ]
        shared = polygons.shapely_overlaps(one[0].flatten(1), other[0].flatten(1), "iof") * torch.tensor(
            sizes[0]
        )
        scale = torch.tensor(np.minimum(*sizes))
        close(area[0].detach().cpu() / scale, shared / scale, atol=1e-5)
        # A corner that moves by 1 sweeps no more than its two sides are long.
        for box, grad in zip((one, other), torch.autograd.grad(area.sum(), leaves), strict=True):
            assert (
                grad.cpu().norm(dim=3) <= (box - box.roll(1, 2)).norm(dim=3).sum(2, keepdim=True) / 2
            ).all()
        roundings = 8 * torch.finfo(dtype).eps * torch.cat([one, other]).abs().amax((0, 2, 3))
        for outline in zip(
            vertices[0].detach().cpu().double().numpy(), shared, roundings.tolist(), strict=True
        ):
            _assert_closed_outline(*outline)


def _assert_closed_outline(vertices, area, rounding):
    ring = vertices[vertices.any(1)]
    assert not vertices[len(ring) :].any() and (ring[:1] == ring[-1:]).all()
    if len(ring):
        x, y = (ring - ring[:-1].mean(0)).T
        assert y[0] >= -rounding and y[-2] <= rounding
        enclosed = (x[:-1] * y[1:] - y[:-1] * x[1:]).sum() / 2
        assert abs(enclosed - area) <= 1e-5 * area + 4 * rounding * (np.hypot(x, y).max() + rounding)


def faults_of_mmcv_are_mended(device, dtype, count):
    tensor = functools.partial(torch.tensor, device=device, dtype=dtype)
    square = tensor([[0, 0, 1, 0, 1, 1, 0, 1]])

    on_edges, corners = tensor([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5], [1, 1]]), square.view(4, 2)
    orders = [each.roll(shift, 0).flatten() for each in (corners, corners.flip(0)) for shift in range(4)]
    assert not points_in_polygons(on_edges, torch.stack(orders)).any()

    _, grad = convex_giou(tensor([nine(2, 2, 4, 4, 2, 5)]), 8 * square)
    close(grad[0, 0].item(), -1 / 128)

    for side, iou in ((0, 0.0), (1e-5, 1.0)):
        close(convex_iou(side * tensor([nine(0, 0, 1, 0, 1, 1, 0, 1)]), side * square).item(), iou)

    low, high, by = 0.01, 1024, 1e-4
    border = [low, 300, low, low, low + by, low, high, low, high, low + by, high, high, 500, high, low, high]
    close(
        min_area_polygons(tensor([[*border, low, high - by]])),
        tensor([[high, low, low, low, low, high, high, high]]),
    )

    diamond, boxes = (
        tensor([[[[1, 0], [0, 1], [-1, 0], [0, -1]]]]),
        tensor([[[0, 0, 2, 2, 0], [0, 0, 4, 4, 0]]]),
    )
    small, large = box2corners(boxes).split(1, dim=1)
    close(oriented_box_intersection_2d(diamond, 10 * large)[0].item(), 2.0)
    close(oriented_box_intersection_2d(small + 1e4, large + 1e4)[0].item(), 4.0)


CHECKS = [
    convex_iou_equals_shapely,
    convex_giou_equals_shapely,
    convex_giou_has_shapelys_derivative,
    min_area_polygons_holds_the_points_in_opencvs_area,
    points_in_polygons_equals_shapely,
    box_intersection_equals_shapely,
    faults_of_mmcv_are_mended,
]
