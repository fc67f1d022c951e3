"""One training step and one prediction of MMDetection3D's detectors on pillars, on tuned kernels alone."""

import pytest
import torch

from mmops.ops import DynamicScatter

# Each config, the ops that it must reach, and those of them that a gradient passes through.
DETECTORS = {
    "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class": ("voxelization nms_rotated", ""),
    "dynamic_voxelization/pointpillars_dv_secfpn_8xb6-160e_kitti-3d-car": (
        "dynamic_voxelization dynamic_scatter nms_rotated",
        "dynamic_scatter",
    ),
    "centerpoint/centerpoint_pillar02_second_secfpn_8xb4-cyclic-20e_nus-3d": ("voxelization nms_rotated", ""),
}


@pytest.mark.parametrize("name", DETECTORS, ids=lambda name: name.split("/")[1])
def test_trains_and_predicts(step_mmdet3d, name):
    stepped = step_mmdet3d(name)
    assert [stepped.forward, stepped.backward] == [set(each.split()) for each in DETECTORS[name]]
    encoder = [value for key, value in stepped.model.named_parameters() if "voxel_encoder" in key]
    assert encoder and all(parameter.grad.any() for parameter in encoder)


@pytest.mark.usefixtures("step_mmdet3d")
@pytest.mark.parametrize("average", [False, True])
def test_its_own_scatter_layer_gives_the_values_and_gradients_of_ours(average):
    from mmdet3d.models.data_preprocessors.voxelize import DynamicScatter3D

    feats, coors = torch.randn(50, 4, requires_grad=True), torch.randint(-1, 3, (50, 3), dtype=torch.int32)
    theirs, ours = (layer(None, None, average)(feats, coors) for layer in (DynamicScatter3D, DynamicScatter))
    torch.testing.assert_close(theirs, ours)
    upstream = torch.randn_like(ours[0])
    torch.testing.assert_close(*(torch.autograd.grad(each[0], feats, upstream) for each in (theirs, ours)))
