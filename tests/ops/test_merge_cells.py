import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmops.ops.merge_cells import ConcatCell, GlobalPoolingCell, SumCell


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("cell", "merge"),
    [
        (SumCell, lambda a, b: a + b),
        (ConcatCell, lambda a, b: torch.cat([a, b], 1)),
        (GlobalPoolingCell, lambda a, b: b + F.adaptive_avg_pool2d(b, 1).sigmoid() * a),
    ],
)
def test_the_smaller_map_grows_then_both_are_merged_and_convolved(cell, merge):
    module, small, large = cell(4, 6), torch.randn(2, 4, 3, 5), torch.randn(2, 4, 6, 10)
    grown = small.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_close(module(small, large), module.out_conv.conv(merge(grown, large).relu()))
    assert_close(module(large, small), module.out_conv.conv(merge(large, grown).relu()))


def test_a_map_shrinks_by_the_maximum_of_zero_padded_windows():
    x = torch.tensor([-1.0, -2, 3, 4, -5, -6, -7]).view(1, 1, 1, 7)
    cell = SumCell(1, 1, with_out_conv=False)
    assert cell(x, torch.zeros(1, 1, 1, 3), out_size=[1, 3]).flatten().tolist() == [0, 4, 0]


def test_bilinear_growth():
    x, cell = (
        torch.tensor([0.0, 4]).view(1, 1, 1, 2),
        SumCell(1, 1, with_out_conv=False, upsample_mode="bilinear"),
    )
    assert cell(x, torch.zeros(1, 1, 1, 4)).flatten().tolist() == [0, 1, 3, 4]


def test_layers_come_from_configs_which_stay_unchanged():
    norm = {"type": "GN", "num_groups": 2, "requires_grad": False}
    cell = ConcatCell(
        4,
        4,
        out_conv_cfg={"kernel_size": 1, "bias": False, "groups": 4},
        out_norm_cfg={"type": nn.BatchNorm2d},
        out_conv_order=["norm", "act", "conv"],
        with_input2_conv=True,
        input_norm_cfg=norm,
    )
    assert {name: (*p.shape, p.requires_grad) for name, p in cell.named_parameters()} == {
        "out_conv.conv.weight": (4, 2, 1, 1, True),
        "out_conv.bn.weight": (8, True),
        "out_conv.bn.bias": (8, True),
        "input2_conv.conv.weight": (4, 4, 3, 3, True),
        "input2_conv.conv.bias": (4, True),
        "input2_conv.gn.weight": (4, False),
        "input2_conv.gn.bias": (4, False),
    }
    assert norm == {"type": "GN", "num_groups": 2, "requires_grad": False}
    x1, x2 = torch.randn(2, 2, 4, 3, 3)
    merged = torch.cat([x1, cell.input2_conv.gn(cell.input2_conv.conv(x2)).relu()], 1)
    assert_close(cell(x1, x2), cell.out_conv.conv(cell.out_conv.bn(merged).relu()))


def test_no_images_give_zero_gradients():
    cell = GlobalPoolingCell(4, 4)
    result = cell(torch.zeros(0, 4, 2, 2), torch.zeros(0, 4, 8, 8), 4)
    result.sum().backward()
    assert result.shape == (0, 4, 4, 4)
    assert not any(parameter.grad.any() for parameter in cell.parameters())


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"x2 must have shape \(1, 4, H, W\), got \(1, 3, 2, 2\)"):
        SumCell(4, 4)(torch.zeros(1, 4, 2, 2), torch.zeros(1, 3, 2, 2))
    with pytest.raises(TypeError, match="out_channels must be an integer, got None"):
        GlobalPoolingCell()
    with pytest.raises(ValueError, match=r"a layer's type must be .* got 'BM'"):
        SumCell(4, 4, out_norm_cfg={"type": "BM"})
    with pytest.raises(ValueError, match="once each"):
        SumCell(4, 4, out_conv_order=("conv", "act"))
