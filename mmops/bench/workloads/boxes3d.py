"""Points in 3D boxes, and their pooling."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import compiled, on_reference, on_reference_and_compiled
from mmops.bench.workloads._scenes import lidar
from mmops.bench.workloads.voxels import scan
from mmops.ops.points_in_boxes import points_in_boxes_all, points_in_boxes_part
from mmops.ops.roiaware_pool3d import roiaware_pool3d
from mmops.ops.roipoint_pool3d import roipoint_pool3d


def _scan_and_boxes(setup: Setup) -> tuple[Tensor, Tensor]:
    return scan("nus", setup)[None, :, :3].contiguous(), lidar("nus").boxes[None].to(setup.device)


def _proposals(setup: Setup) -> tuple[Tensor, Tensor]:
    """Return a KITTI-sized cloud, and 128 boxes that scatter round the objects in it."""
    points, boxes = lidar("kitti")
    points = points[:, :3].contiguous()
    seen = boxes[points_in_boxes_all(points[None], boxes[None])[0].any(0)]
    boxes = seen[torch.randint(len(seen), (128 * setup.scale,))]
    return points.to(setup.device), (boxes + 0.1 * torch.randn_like(boxes)).to(setup.device)


def _threaded_loop(points: Tensor, boxes: Tensor) -> Call:
    """Try each box for each point, the height first, until one holds it."""
    import numba

    @numba.njit(parallel=True)
    def loop(points: Any, boxes: Any, cos: Any, sin: Any) -> Any:
        result = np.full(len(points), -1, np.int32)
        for at in numba.prange(len(points)):
            x, y, z = points[at, 0], points[at, 1], points[at, 2]
            for box in range(len(boxes)):
                if boxes[box, 2] <= z <= boxes[box, 2] + boxes[box, 5]:
                    east, north = x - boxes[box, 0], y - boxes[box, 1]
                    along, across = east * cos[box] + north * sin[box], north * cos[box] - east * sin[box]
                    if abs(along + along) < boxes[box, 3] and abs(across + across) < boxes[box, 4]:
                        result[at] = box
                        break
        return result

    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    yaws = boxes[0, :, 6].double()
    arrays = [each.clone().numpy() for each in (points[0], boxes[0], yaws.cos().float(), yaws.sin().float())]
    return lambda: torch.from_numpy(loop(*arrays))[None]


@workload("points_in_boxes_part", cpu=8, cuda=1, max_growth=12)
def part(setup: Setup) -> Contest:
    points, boxes = _scan_and_boxes(setup)
    ours = functools.partial(points_in_boxes_part, points, boxes)
    peers = {"numba": Peer(lambda: _threaded_loop(points, boxes))} if points.is_cpu else on_reference(ours)
    return Contest(ours, peers, inputs=[points, boxes])


def _inside_each_box(points: Tensor, columns: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One cloud. Compiled, this is quicker than `reference` is."""
    x, y, z, length, width, height, _ = columns[0]
    dx, dy, dz = points[..., :1] - x, points[..., 1:2] - y, points[..., 2:] - (z + height / 2)
    along, across = dx * cos + dy * sin, dy * cos - dx * sin
    return ((2 * along.abs() < length) & (2 * across.abs() < width) & (2 * dz.abs() <= height)).int()


@workload("points_in_boxes_all", cpu=5, cuda=1, max_growth=12)
def every_box(setup: Setup) -> Contest:
    inputs = _scan_and_boxes(setup)
    ours = functools.partial(points_in_boxes_all, *inputs)

    def fused() -> Call:
        function = compiled(_inside_each_box)
        points, boxes = inputs
        yaws = boxes[..., 6].double()
        return lambda: function(points, boxes.mT.contiguous(), yaws.cos().float(), yaws.sin().float())

    peers = {**on_reference(ours), "torch.compile": Peer(fused)}
    return Contest(ours, peers, inputs=inputs, target_of="reference")


@workload("roiaware_pool3d/train", cpu=5, cuda=1, max_growth=12)
def roi_aware_train(setup: Setup) -> Contest:
    """As in Part-A2: the maximum of 16 channels in 14 cells a side."""
    points, boxes = _proposals(setup)
    features = torch.randn(len(points), 16).to(setup.device).requires_grad_()
    upstream = torch.randn(len(boxes), 14, 14, 14, 16).to(setup.device)
    ours = training(lambda: roiaware_pool3d(boxes, points, features, 14), [features], upstream)
    return Contest(ours, on_reference(ours), inputs=[points, boxes, features, upstream])


@workload("roipoint_pool3d", cpu=5, cuda=1, max_growth=12)
def roi_points(setup: Setup) -> Contest:
    """As in PointRCNN: 512 points with 130 channels."""
    points, boxes = _proposals(setup)
    inputs = points[None], torch.randn(1, len(points), 130).to(setup.device), boxes[None]
    ours = functools.partial(roipoint_pool3d, *inputs)
    peers = on_reference_and_compiled("roipoint_pool3d", ours)
    return Contest(ours, peers, inputs=inputs, target_of="reference")
