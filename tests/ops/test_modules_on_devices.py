"""Each Module gives on every device what `reference` gives on the host."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

import mmops
from mmops import ops
from mmops.testing import assert_close


def maps(channels=8):
    return torch.randn(2, channels, 5, 6, requires_grad=True)


def rois():
    return torch.tensor([[1, 0.7, 1.2, 5.1, 4.3], [0, 2.3, 0.9, 4.4, 2.6]])


def attention_inputs():
    levels = {"spatial_shapes": torch.tensor([[2, 3]]), "level_start_index": torch.tensor([0])}
    return {"query": torch.randn(6, 2, 8), "reference_points": torch.rand(2, 6, 1, 2), **levels}


MODULES = {
    "CARAFEPack": ((8, 2, 3), lambda: [maps()]),
    "ConcatCell": ((8, 4), lambda: [maps(), torch.randn(2, 8, 3, 3)]),
    "CornerPool": (("left",), lambda: [maps()]),
    "CrissCrossAttention": ((8,), lambda: [maps()]),
    "DCNv3": ((8,), lambda: [torch.randn(2, 5, 6, 8, requires_grad=True)]),
    "DCNv4": ((8,), lambda: [torch.randn(2, 25, 8, requires_grad=True)]),
    "DeformConv2dPack": ((8, 4, 3), lambda: [maps()]),
    "DeformRoIPool": ((2,), lambda: [maps(), rois(), torch.zeros(0)]),
    "DeformRoIPoolPack": ((2, 8, 4), lambda: [maps(), rois()]),
    "MaskedConv2d": ((8, 4, 3, 1, 1), lambda: [maps()[:1], (torch.rand(1, 5, 6) > 0.5).float()]),
    "ModulatedDeformConv2dPack": ((8, 4, 3), lambda: [maps()]),
    "ModulatedDeformRoIPoolPack": ((2, 8, 4), lambda: [maps(), rois()]),
    "MultiScaleDeformableAttention": ((8, 2, 1, 2, 64, 0.0), attention_inputs),
    "PSAMask": (("collect", (3, 3)), lambda: [maps(9)]),
    "RoIAlign": ((2,), lambda: [maps(), rois()]),
    "RoIAlignRotated": ((2, 1.0), lambda: [maps(), torch.cat([rois(), torch.rand(2, 1)], 1)]),
    "RoIPool": ((2,), lambda: [maps(), rois()]),
    "SAConv2d": ((8, 4, 3, 1, 1), lambda: [maps()]),
    "SigmoidFocalLoss": ((2.0, 0.25), lambda: [maps()[0, 0], torch.tensor([0, 6, 2, 5, 1])]),
    "SimpleRoIAlign": ((2, 1.0), lambda: [maps()[:1], rois()[1:]]),
    "SoftmaxFocalLoss": ((2.0, 0.25), lambda: [maps()[0, 0], torch.tensor([0, 3, 2, 5, 1])]),
    "SyncBatchNorm": ((8,), lambda: [maps()]),
}


def run(module, inputs, device):
    module = copy.deepcopy(module).to(device)
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), inputs
    )
    result = module(**inputs) if isinstance(inputs, dict) else module(*inputs)
    assert result.device == device
    given = inputs.values() if isinstance(inputs, dict) else inputs
    leaves = [each for each in (*given, *module.parameters()) if each.requires_grad]
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(device)
    gradients = torch.autograd.grad(result, leaves, upstream, materialize_grads=True)
    # As one vector, since a gradient that is 0 but for rounding has no scale of its own.
    return result, torch.cat([each.flatten() for each in gradients])


@pytest.mark.filterwarnings("ignore::mmops.FallbackWarning")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_agrees_with_the_host(name, device):
    options, make_inputs = MODULES[name]
    module, inputs = getattr(ops, name)(*options), make_inputs()
    for parameter in module.parameters():  # Offsets and gates start at zero, which would hide them.
        torch.nn.init.normal_(parameter, std=0.2)
    with mmops.use_backend("reference"):
        expected = run(module, inputs, torch.device("cpu"))
    assert_close(run(module, inputs, device), expected)
