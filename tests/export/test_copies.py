import copy
import pickle

import pytest
import torch
from torch import nn, randn

import mmops
from mmops import ops
from mmops.testing import assert_close
from tests.export.models import randomised, rois


def attention_inputs(input):
    tokens = input.flatten(2).permute(2, 0, 1)
    return (tokens, *[None] * 5, torch.rand(2, 16, 1, 2), [[4, 4]])


def pooling(input):
    return input, rois(3)


def classes(input):
    return input.view(-1, 4), torch.randint(4, (input.numel() // 4,))


def cloud(input):
    return input.view(2, 48, 3)


def sites(rank):
    rows = (torch.rand(2, *[4] * rank) > 0.6).nonzero().int()
    return lambda x: (ops.SparseConvTensor(randn(len(rows), 9), rows, [4] * rank, 2),)


def after_a_strided_layer(rank):
    layer = getattr(ops, f"SparseConv{rank}d")(9, 9, 2, 2, indice_key="down")
    return lambda x: (layer(*sites(rank)(x)),)


def comparable(result):
    return (result.features, result.indices) if isinstance(result, ops.SparseConvTensor) else result


GRID, BOX = ([1, 1, 1], [-2, -2, -2, 2, 2, 2]), torch.tensor([[0.0, 0, -1, 2, 2, 2, 0.5]])

# The arguments of each Module, and what makes its inputs from a map of (2, 9, 4, 4).
CASES = {
    "BezierAlign": ((2, 0.25, 0), lambda x: (x, torch.cat([rois(3), randn(3, 12)], 1))),
    "BorderAlign": ((2,), lambda x: (x[:, :8], randn(2, 3, 4))),
    "CARAFE": ((3, 1, 2), lambda x: (x, randn(2, 9, 8, 8))),
    "CARAFENaive": ((3, 1, 2), lambda x: (x, randn(2, 9, 8, 8))),
    "CARAFEPack": ((9, 2), lambda x: (x,)),
    "ConcatCell": ((9, 4), lambda x: (x, x)),
    "CornerPool": (("left",), lambda x: (x,)),
    "Correlation": ((3, 1, 2, 1), lambda x: (x, x.flip(0))),
    "CrissCrossAttention": ((9,), lambda x: (x,)),
    "DCNv3": ((9, 3, 3, 1, 1, 1, 3), lambda x: (x.movedim(1, 3),)),
    "DCNv4": ((9, 3, 1, 1, 1, 3), lambda x: (x.flatten(2).mT,)),
    "DeformConv2d": ((9, 4, 3), lambda x: (x, randn(2, 18, 2, 2))),
    "DeformConv2dPack": ((9, 4, 3), lambda x: (x,)),
    "DeformRoIPool": ((2, 0.25), lambda x: (*pooling(x), randn(3, 2, 2, 2))),
    "DeformRoIPoolPack": ((2, 9, 8, 0.25), pooling),
    "FusedBiasLeakyReLU": ((9,), lambda x: (x,)),
    "GlobalPoolingCell": ((9, 4), lambda x: (x, x)),
    "MaskedConv2d": ((9, 4, 1), lambda x: (x[:1], x[:1, 0] > 0)),
    "ModulatedDeformConv2d": ((9, 4, 3), lambda x: (x, randn(2, 18, 2, 2), randn(2, 9, 2, 2))),
    "ModulatedDeformConv2dPack": ((9, 4, 3), lambda x: (x,)),
    "ModulatedDeformRoIPoolPack": ((2, 9, 8, 0.25), pooling),
    "MultiScaleDeformableAttention": ((9, 3, 1), attention_inputs),
    "MultiScaleRoIAlign": ((["p4"], 2, 2), lambda x: ({"p4": x}, [rois(3)[:, 1:]] * 2, [(16, 16)])),
    "PrRoIPool": ((2, 0.25), pooling),
    "PSAMask": (("collect", 3), lambda x: (x,)),
    "RiRoIAlignRotated": ((2, 0.25, 0, 3), lambda x: (x, torch.cat([rois(3), randn(3, 1)], 1))),
    "RoIAlign": ((2, 0.25), pooling),
    "RoIAlignRotated": ((2, 0.25), lambda x: (x, torch.cat([rois(3), randn(3, 1)], 1))),
    "RoIPool": ((2, 0.25), pooling),
    "SAConv2d": ((9, 4, 3, 1, 1), lambda x: (x,)),
    "SigmoidFocalLoss": ((2.0, 0.25), classes),
    "SimpleRoIAlign": ((2, 0.25), lambda x: (x[:1], rois(3) * torch.tensor([0, 1, 1, 1, 1]))),
    "SoftmaxFocalLoss": ((2.0, 0.25), classes),
    "SumCell": ((9, 4), lambda x: (x, x)),
    "SyncBatchNorm": ((9,), lambda x: (x,)),
    "TINShift": ((), lambda x: (x, torch.tensor([[1, -2], [0, 3]]))),
    "DynamicScatter": ((*GRID, True), lambda x: (cloud(x)[0], cloud(x)[1].abs().int())),
    "GroupAll": ((), lambda x: (cloud(x), None, cloud(x).mT)),
    "PointsSampler": (([5],), lambda x: (cloud(x), None)),
    "QueryAndGroup": ((1.0, 4), lambda x: (cloud(x), cloud(x)[:, :5])),
    "RoIAwarePool3d": ((2,), lambda x: (BOX, *cloud(x))),
    "RoIPointPool3d": ((4,), lambda x: (cloud(x), cloud(x), BOX.expand(2, 1, 7))),
    "SparseSequential": ((nn.Linear(9, 2),), sites(2)),
    "Voxelization": ((*GRID, 3), lambda x: (cloud(x)[0],)),
}
for rank in (2, 3):
    CASES |= {
        f"{kind}{rank}d": ((9, 4, 3), sites(rank))
        for kind in ("SparseConv", "SparseConvTranspose", "SubMConv")
    }
    CASES[f"SparseInverseConv{rank}d"] = (9, 4, 2, "down"), after_a_strided_layer(rank)
    CASES[f"SparseMaxPool{rank}d"] = (2,), sites(rank)
MODULES = [
    name
    for name in ops.__all__
    if isinstance(getattr(ops, name), type) and issubclass(getattr(ops, name), nn.Module)
    if name not in ("BaseMergeCell", "SparseModule")
]


@pytest.mark.parametrize("name", MODULES)
def test_a_used_module_survives_deepcopy_and_pickle(name):
    arguments, make_inputs = CASES[name]
    module, inputs = randomised(getattr(ops, name)(*arguments)).eval(), make_inputs(randn(2, 9, 4, 4))
    with mmops.use_backend("reference"):
        expected = comparable(module(*inputs))
        clones = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
        randomised(module)  # A clone must not lean on the original's weights.
        for clone in clones:
            assert type(clone) is type(module) and repr(clone) == repr(module)
            assert_close(comparable(clone(*inputs)), expected, rtol=0, atol=0)
