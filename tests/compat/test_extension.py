"""`mmcv._ext`, called as MMDetection3D and mmcv's own wrappers call it."""

import pytest
import torch

from mmops import ops
from mmops.testing import assert_close

SIZE, RANGE = torch.tensor([1.0, 1, 2]), torch.tensor([0.0, 0, 0, 4, 3, 2])
POINTS = torch.tensor([[3.5, 0.5, 1, 7], [9, 9, 9, 8], [0.5, 2.5, 1, 9], [3.25, 0, 0, 6]])


@pytest.fixture
def extension(installed):
    from mmcv.utils import ext_loader

    return ext_loader.load_ext("_ext", ["hard_voxelize_forward", "iou3d_nms3d_forward"])


def test_hard_voxelization_fills_the_first_rows(extension):
    voxels, count = torch.zeros(3, 2, 4), torch.zeros((), dtype=torch.int64)
    coors, sizes = torch.zeros(3, 3, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    options = {"max_points": 2, "max_voxels": 3, "NDim": 3, "deterministic": True}
    extension.hard_voxelize_forward(POINTS, SIZE, RANGE, voxels, coors, sizes, count, **options)
    assert (count.item(), sizes.tolist(), coors.tolist()) == (2, [2, 1, 0], [[0, 0, 3], [0, 2, 0], [0, 0, 0]])
    assert voxels[..., 3].tolist() == [[7, 6], [9, 0], [0, 0]]
    with pytest.raises(ValueError, match=r"voxels must have room .*\(2, 2, 4\), got \(1, 2, 4\)"):
        extension.hard_voxelize_forward(POINTS, SIZE, RANGE, voxels[:1], coors, sizes, count, **options)


def test_dynamic_voxelization_fills_a_row_for_each_point(extension):
    coors = torch.zeros(4, 3, dtype=torch.int32)
    extension.dynamic_voxelize_forward(POINTS, SIZE, RANGE, coors, NDim=3)
    assert coors.tolist() == [[0, 0, 3], [-1, -1, -1], [0, 2, 0], [0, 0, 3]]
    with pytest.raises(ValueError, match="NDim must be 3, got 2"):
        extension.dynamic_voxelize_forward(POINTS, SIZE, RANGE, coors, NDim=2)


@pytest.mark.parametrize(
    ("reduce_type", "reduced", "gradient"),
    [("max", [7, 9], [2, 0, 4, 0]), ("mean", [6.5, 9], [1, 0, 4, 1]), ("sum", [13, 9], [2, 0, 4, 2])],
)
def test_points_to_voxels_and_back(extension, reduce_type, reduced, gradient):
    feats, coors = POINTS[:, 3:], ops.voxelization(POINTS, SIZE, RANGE, -1)
    result, cells, voxel_of_point, counts = extension.dynamic_point_to_voxel_forward(
        feats, coors, reduce_type
    )
    assert (result.flatten().tolist(), cells.tolist()) == (reduced, [[0, 0, 3], [0, 2, 0]])
    assert (voxel_of_point.tolist(), counts.tolist()) == ([0, -1, 1, 0], [2, 1])
    grad_feats, upstream = torch.zeros_like(feats), torch.tensor([[2.0], [4]])
    with torch.no_grad():
        extension.dynamic_point_to_voxel_backward(
            grad_feats, upstream, feats, result, voxel_of_point, counts, reduce_type
        )
    assert grad_feats.flatten().tolist() == gradient


@pytest.mark.parametrize(
    ("name", "kept"), [("iou3d_nms3d_forward", [0, 1]), ("iou3d_nms3d_normal_forward", [0])]
)
def test_suppression_of_sorted_boxes(extension, name, kept):
    boxes = torch.tensor([[0, 0, 0, 4, 1, 1, yaw] for yaw in (0, 1.5, 0.05)])
    keep, count = torch.zeros(3, dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    getattr(extension, name)(boxes, keep, count, nms_overlap_thresh=0.5)
    assert keep[:count].tolist() == kept


def test_overlaps_of_footprints(extension):
    boxes, areas = torch.tensor([[0.0, 0, 0, 4, 1, 1, 0], [1, 0, 9, 4, 2, 1, 0]]), torch.zeros(2, 2)
    extension.iou3d_boxes_overlap_bev_forward(boxes, boxes, areas)
    assert_close(areas, torch.tensor([[4.0, 3], [3, 8]]))
