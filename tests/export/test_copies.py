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


# The arguments of each Module, and what makes its inputs from a map of (2, 9, 4, 4).
CASES = {
    "CARAFE": ((3, 1, 2), lambda x: (x, randn(2, 9, 8, 8))),
    "CARAFENaive": ((3, 1, 2), lambda x: (x, randn(2, 9, 8, 8))),
    "CARAFEPack": ((9, 2), lambda x: (x,)),
    "ConcatCell": ((9, 4), lambda x: (x, x)),
    "CornerPool": (("left",), lambda x: (x,)),
    "CrissCrossAttention": ((9,), lambda x: (x,)),
    "DeformConv2d": ((9, 4, 3), lambda x: (x, randn(2, 18, 2, 2))),
    "DeformConv2dPack": ((9, 4, 3), lambda x: (x,)),
    "DeformRoIPool": ((2, 0.25), lambda x: (*pooling(x), randn(3, 2, 2, 2))),
    "DeformRoIPoolPack": ((2, 9, 8, 0.25), pooling),
    "GlobalPoolingCell": ((9, 4), lambda x: (x, x)),
    "MaskedConv2d": ((9, 4, 1), lambda x: (x[:1], x[:1, 0] > 0)),
    "ModulatedDeformConv2d": ((9, 4, 3), lambda x: (x, randn(2, 18, 2, 2), randn(2, 9, 2, 2))),
    "ModulatedDeformConv2dPack": ((9, 4, 3), lambda x: (x,)),
    "ModulatedDeformRoIPoolPack": ((2, 9, 8, 0.25), pooling),
    "MultiScaleDeformableAttention": ((9, 3, 1), attention_inputs),
    "PSAMask": (("collect", 3), lambda x: (x,)),
    "RoIAlign": ((2, 0.25), pooling),
    "RoIAlignRotated": ((2, 0.25), lambda x: (x, torch.cat([rois(3), randn(3, 1)], 1))),
    "RoIPool": ((2, 0.25), pooling),
    "SAConv2d": ((9, 4, 3, 1, 1), lambda x: (x,)),
    "SigmoidFocalLoss": ((2.0, 0.25), classes),
    "SimpleRoIAlign": ((2, 0.25), lambda x: (x[:1], rois(3) * torch.tensor([0, 1, 1, 1, 1]))),
    "SoftmaxFocalLoss": ((2.0, 0.25), classes),
    "SumCell": ((9, 4), lambda x: (x, x)),
    "SyncBatchNorm": ((9,), lambda x: (x,)),
}
MODULES = [
    name
    for name in ops.__all__
    if isinstance(getattr(ops, name), type) and issubclass(getattr(ops, name), nn.Module)
    if not name.startswith("Base")
]


@pytest.mark.parametrize("name", MODULES)
def test_a_used_module_survives_deepcopy_and_pickle(name):
    arguments, make_inputs = CASES[name]
    module, inputs = randomised(getattr(ops, name)(*arguments)).eval(), make_inputs(randn(2, 9, 4, 4))
    with mmops.use_backend("reference"):
        expected = module(*inputs)
        clones = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
        randomised(module)  # A clone must not lean on the original's weights.
        for clone in clones:
            assert type(clone) is type(module) and repr(clone) == repr(module)
            assert_close(clone(*inputs), expected, rtol=0, atol=0)
