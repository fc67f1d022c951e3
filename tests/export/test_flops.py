"""FLOP counts, beside those that the same counter gives for plain torch layers."""

import pytest
import torch
from mmengine.analysis import get_model_complexity_info
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mmops import ops

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

CONVOLUTION = {"in_channels": 4, "out_channels": 6, "kernel_size": (3, 2), "stride": 2, "groups": 2}
MAPS = torch.randn(2, 4, 9, 8)
SITES = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 3, 3]])


def by_torch(module, *inputs):
    """Return the FLOPs forward and backward."""
    with FlopCounterMode(display=False) as forward:
        output = module(*inputs)
    with FlopCounterMode(display=False) as backward:
        output.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def by_mmengine(module, *inputs):
    return get_model_complexity_info(module, inputs=inputs, show_table=False, show_arch=False)["flops"]


@pytest.mark.parametrize(
    ("layer", "more"),
    [
        (ops.DeformConv2d, [torch.zeros(2, 12, 4, 4)]),
        (ops.ModulatedDeformConv2d, [torch.zeros(2, 12, 4, 4), torch.ones(2, 6, 4, 4)]),
        (ops.MaskedConv2d, [torch.ones(2, 4, 4)]),
    ],
)
def test_a_convolution_counts_as_the_dense_one(layer, more):
    ours, dense = layer(**CONVOLUTION), nn.Conv2d(**CONVOLUTION)
    multiply_adds = by_mmengine(dense, MAPS)
    assert by_mmengine(ours, MAPS, *more) == multiply_adds > 0
    ours, dense = layer(**CONVOLUTION | {"groups": 1}), nn.Conv2d(**CONVOLUTION | {"groups": 1})
    for maps in (MAPS, MAPS.clone().requires_grad_()):
        assert by_torch(ours, maps, *more) == by_torch(dense, maps)


def test_a_pack_adds_its_predictor_and_a_frozen_weight_costs_nothing():
    pack = ops.ModulatedDeformConv2dPack(4, 6, 3)
    convolving, predicting = by_torch(nn.Conv2d(4, 6, 3), MAPS)[0], by_torch(nn.Conv2d(4, 27, 3), MAPS)[0]
    assert by_torch(pack, MAPS) == (convolving + predicting, 2 * convolving + predicting)
    pack.weight.requires_grad_(False)
    assert by_torch(pack, MAPS)[1] == convolving + predicting


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ops.SubMConv2d(5, 7, 3)

    def forward(self, features):
        return self.conv(ops.SparseConvTensor(features, SITES, [4, 4], 1)).features


def test_a_sparse_convolution_counts_links_where_they_can_be_read_and_else_taps():
    features, links = torch.randn(3, 5, requires_grad=True), 3 + 2
    assert by_torch(Sparse(), features) == (2 * links * 5 * 7, 4 * links * 5 * 7)
    assert by_mmengine(Sparse(), features) == 3 * 9 * 5 * 7


class Attend(nn.Module):
    def forward(self, value, locations, weights):
        return ops.multi_scale_deformable_attn_pytorch(value, torch.tensor([[3, 4]]), locations, weights)


class Sample(nn.Module):
    def forward(self, value, locations, weights):
        maps = value.permute(0, 2, 3, 1).reshape(4, 8, 3, 4)
        return nn.functional.grid_sample(
            maps, locations.transpose(1, 2).reshape(4, 5, 3, 2), align_corners=False
        )


def test_attention_counts_as_the_sampling_that_it_replaces():
    inputs = torch.randn(2, 12, 2, 8), torch.rand(2, 5, 2, 1, 3, 2), torch.rand(2, 5, 2, 1, 3)
    multiply_adds = by_mmengine(Sample(), *inputs)
    assert by_mmengine(Attend(), *inputs) == multiply_adds > 0
    leaves = [each.requires_grad_() for each in inputs]
    assert by_torch(Attend(), *leaves) == (2 * multiply_adds, 4 * multiply_adds)
