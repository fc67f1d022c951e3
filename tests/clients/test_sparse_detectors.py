"""One training step and one prediction of MMDetection3D's models on sparse convolutions."""

import pytest

from mmops.ops.sparse_conv import SparseConvolution

# Each config, the other ops that it must reach, and those of them that a gradient passes through.
MODELS = {
    "second/second_hv_secfpn_8xb6-80e_kitti-3d-3class": ("voxelization nms_rotated", ""),
    "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d": ("voxelization nms_rotated", ""),
    "parta2/parta2_hv_secfpn_8xb2-cyclic-80e_kitti-3d-3class": ("roiaware_pool3d sparse_max_pool",) * 2,
    "pv_rcnn/pv_rcnn_8xb2-80e_kitti-3d-3class": ("furthest_point_sample ball_query", "grouping_operation"),
    "cylinder3d/cylinder3d_4xb4-3x_semantickitti": ("dynamic_scatter", "dynamic_scatter"),
}


@pytest.mark.filterwarnings("ignore:indice_key .* also serve")
@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.split("/")[0])
def test_trains_and_predicts(step_mmdet3d, name):
    stepped, (forward, backward) = step_mmdet3d(name), MODELS[name]
    assert stepped.forward >= {"sparse_rulebook", "sparse_convolution", *forward.split()}
    assert stepped.backward >= {"sparse_convolution", *backward.split()}
    layers = [each for each in stepped.model.modules() if isinstance(each, SparseConvolution)]
    assert len(layers) >= 12 and all(layer.weight.grad.any() for layer in layers)
