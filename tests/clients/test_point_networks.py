"""One training step and one prediction of MMDetection3D's networks on raw points, on tuned kernels alone."""

import pytest

_DOWN = "furthest_point_sample gather_points"
_GROUP, _UP = "grouping_operation", "three_interpolate"
# Each config, the ops that it must reach with no gradient, and those that a gradient passes through.
NETWORKS = {
    "votenet/votenet_8xb8_scannet-3d": (
        "furthest_point_sample ball_query three_nn points_in_boxes_all",
        f"gather_points {_GROUP} {_UP}",
    ),
    "3dssd/3dssd_4xb4_kitti-3d-car": (
        f"{_DOWN} furthest_point_sample_with_features ball_query points_in_boxes_all batched_nms",
        _GROUP,
    ),
    "point_rcnn/point-rcnn_8xb2_kitti-3d-3class": (
        f"{_DOWN} ball_query three_nn points_in_boxes_part roipoint_pool3d box_iou_rotated nms_rotated",
        f"{_GROUP} {_UP}",
    ),
    "pointnet2/pointnet2_ssg_2xb16-cosine-50e_s3dis-seg": (f"{_DOWN} ball_query three_nn", f"{_GROUP} {_UP}"),
    "dgcnn/dgcnn_4xb32-cosine-100e_s3dis-seg_test-area5": ("knn", _GROUP),
    "paconv/paconv_ssg-cuda_8xb8-cosine-200e_s3dis-seg": (
        f"{_DOWN} knn three_nn {_GROUP}",
        f"assign_score_withk {_UP}",
    ),
}


@pytest.mark.parametrize("name", NETWORKS, ids=lambda name: name.split("/")[0])
def test_trains_and_predicts(step_mmdet3d, name):
    stepped, (constant, differentiated) = step_mmdet3d(name), (set(each.split()) for each in NETWORKS[name])
    assert (stepped.forward, stepped.backward) == (constant | differentiated, differentiated)
    assert next(stepped.model.backbone.parameters()).grad.any()
