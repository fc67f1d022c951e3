"""The polygon ops of Oriented RepPoints, on an aerial image of 1024 x 1024 pixels."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import on_reference, on_reference_and_compiled
from mmops.ops import convex_giou, convex_iou, min_area_polygons, points_in_polygons
from mmops.ops.diff_iou_rotated import box2corners, oriented_box_intersection_2d
from mmops.testing import assert_close

SIDE, OBJECTS = 1024, 32


def point_sets(setup: Setup) -> Tensor:
    """Nine points round each of the 21,824 places of a five-level pyramid. They deviate by 1.2 strides."""
    levels = []
    for stride in (8, 16, 32, 64, 128) * setup.scale * (1 if setup.device.type == "cpu" else setup.batch):
        steps = torch.arange(0.0, SIDE, stride)
        places = torch.cartesian_prod(steps, steps).flip(1)
        levels.append(places[:, None] + 1.2 * stride * torch.randn(len(places), 9, 2))
    return torch.cat(levels).flatten(1).to(setup.device)


def objects(setup: Setup, count: int = OBJECTS) -> Tensor:
    """Rotated boxes of 20 to 160 by 10 to 70 pixels, as `(count, 8)` corners."""
    low, high = torch.tensor([50, 50, 20, 10, -1.5]), torch.tensor([SIDE - 50, SIDE - 50, 160, 70, 1.5])
    return box2corners(low.lerp(high, torch.rand(1, count, 5))).view(count, 8).to(setup.device)


def _peers(setup: Setup, ours: Call, opencv: Any) -> dict[str, Peer]:
    return {**on_reference(ours), **({"opencv": Peer(opencv)} if setup.device.type == "cpu" else {})}


def _assert_same_areas(theirs: Any, ours: Tensor) -> None:
    """A set may have several smallest rectangles. OpenCV gives each as its centre, sides and angle."""

    def areas(corners: Tensor) -> Tensor:
        return corners.view(-1, 4, 2).diff(dim=1)[:, :2].norm(dim=2).prod(1)

    given = areas(theirs) if torch.is_tensor(theirs) else torch.tensor([w * h for _, (w, h), _ in theirs])
    assert_close(given, areas(ours), rtol=1e-3, atol=0)


@workload("min_area_polygons/reppoints", cpu=20, cuda=5, max_growth=12)
def smallest_rectangles(setup: Setup) -> Contest:
    sets = point_sets(setup)

    def opencv() -> Call:
        import cv2

        return lambda: [cv2.minAreaRect(points) for points in sets.view(-1, 9, 2).numpy()]

    ours = functools.partial(min_area_polygons, sets)
    return Contest(ours, _peers(setup, ours, opencv), inputs=[sets], compare=_assert_same_areas)


@workload("convex_iou/reppoints", cpu=20, cuda=5, max_growth=12)
def hulls_against_objects(setup: Setup) -> Contest:
    sets, quads = point_sets(setup), objects(setup)

    def opencv() -> Call:
        """Only the sets whose bounds touch an object's are wrapped and intersected."""
        import cv2

        def call() -> Tensor:
            points, corners = sets.view(-1, 9, 2).numpy(), quads.view(-1, 4, 2).numpy()
            (low, high), (quad_low, quad_high) = (
                each.aminmax(dim=1) for each in (sets.view(-1, 9, 2), quads.view(-1, 4, 2))
            )
            rows, columns = (
                ((low[:, None] <= quad_high) & (high[:, None] >= quad_low)).all(2).numpy().nonzero()
            )
            hulls = {row: cv2.convexHull(points[row]) for row in set(rows.tolist())}
            pairs = list(zip(rows.tolist(), columns.tolist(), strict=True))
            shared = np.array(
                [cv2.intersectConvexConvex(hulls[row], corners[column])[0] for row, column in pairs]
            )
            areas, quad_areas = np.zeros(len(points)), np.array([cv2.contourArea(each) for each in corners])
            areas[list(hulls)] = [cv2.contourArea(each) for each in hulls.values()]
            ious = np.zeros((len(points), len(corners)), np.float32)
            ious[rows, columns] = shared / (areas[rows] + quad_areas[columns] - shared)
            return torch.from_numpy(ious)

        return call

    ours = functools.partial(convex_iou, sets, quads)
    compare = functools.partial(assert_close, rtol=0, atol=1e-3)
    return Contest(ours, _peers(setup, ours, opencv), inputs=[sets, quads], compare=compare)


@workload("convex_giou/reppoints", cpu=5, cuda=5, max_growth=12)
def hulls_against_their_objects(setup: Setup) -> Contest:
    """Each set is paired with an object that is centred on its first point."""
    sets = point_sets(setup)
    corners = objects(setup, len(sets)).view(-1, 4, 2)
    quads = (corners - corners.mean(1, keepdim=True) + sets[:, None, :2]).flatten(1)
    ours = functools.partial(convex_giou, sets, quads)
    return Contest(ours, on_reference(ours), inputs=[sets, quads])


@workload("points_in_polygons/reppoints", cpu=5, cuda=5, max_growth=12)
def points_in_objects(setup: Setup) -> Contest:
    points, quads = point_sets(setup)[:, :2].contiguous(), objects(setup)
    ours = functools.partial(points_in_polygons, points, quads)
    peers = on_reference_and_compiled("points_in_polygons", ours)
    return Contest(ours, peers, inputs=[points, quads], target_of="reference")


@workload("oriented_box_intersection_2d/train", cpu=5, cuda=5, max_growth=12)
def boxes_against_their_targets(setup: Setup) -> Contest:
    """An image has 2,048 boxes, each up to a few pixels from its target."""
    targets = objects(setup, 2048 * setup.batch * setup.scale).view(setup.batch, -1, 4, 2)
    turned = targets.lerp(targets.roll(1, 2), torch.rand_like(targets[:, :, :1, :1]) / 4)
    inputs = [(turned + 4 * torch.randn_like(targets[:, :, :1])).requires_grad_(), targets.requires_grad_()]
    ours = training(
        lambda: oriented_box_intersection_2d(*inputs)[0], inputs, torch.randn_like(targets[..., 0, 0])
    )
    return Contest(ours, on_reference(ours), inputs=inputs)
