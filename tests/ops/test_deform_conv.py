import itertools
import math

import pytest
import torch
from torch import nn

from mmops.ops import (
    DeformConv2d,
    DeformConv2dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
    deform_conv2d,
    modulated_deform_conv2d,
)
from mmops.testing import assert_close

PACKS = [DeformConv2dPack, ModulatedDeformConv2dPack]


def bilinear(plane, y, x):
    return sum(
        plane[row][column] * (1 - abs(y - row)) * (1 - abs(x - column))
        for row in (math.floor(y), math.floor(y) + 1)
        for column in (math.floor(x), math.floor(x) + 1)
        if 0 <= row < len(plane) and 0 <= column < len(plane[0])
    )


def loop(input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups):
    outputs, group_in, kh, kw = weight.shape
    result = bias[:, None, None].repeat(len(input), 1, *offset.shape[2:])
    for n, o, y, x, c, i, j in itertools.product(*map(range, (*result.shape, group_in, kh, kw))):
        channel = o // (outputs // groups) * group_in + c
        tap = (channel // (input.shape[1] // deform_groups) * kh + i) * kw + j
        at_y = y * stride[0] - padding[0] + i * dilation[0] + offset[n, 2 * tap, y, x].item()
        at_x = x * stride[1] - padding[1] + j * dilation[1] + offset[n, 2 * tap + 1, y, x].item()
        sample = bilinear(input[n, channel].tolist(), at_y, at_x)
        result[n, o, y, x] += weight[o, c, i, j] * mask[n, tap, y, x] * sample
    return result


def tensors(images=2, channels=4, size=(5, 6), groups=1, deform_groups=1):
    """For a 3x3 kernel with padding 1."""
    return (
        torch.randn(images, channels, *size),
        torch.randn(images, 18 * deform_groups, *size),
        torch.rand(images, 9 * deform_groups, *size),
        torch.randn(6, channels // groups, 3, 3),
        torch.randn(6),
    )


@pytest.mark.usefixtures("host_backend")
class TestFunctions:
    def test_they_are_the_loop(self):
        input, weight, bias = torch.randn(2, 6, 5, 4), torch.randn(4, 3, 2, 3), torch.randn(4)
        offset, mask = 2 * torch.randn(2, 36, 3, 4), torch.rand(2, 18, 3, 4)
        options = ((2, 1), (1, 2), (1, 2), 2, 3)
        assert_close(
            modulated_deform_conv2d(input, offset, mask, weight, bias, *options),
            loop(input, offset, mask, weight, bias, *options),
        )
        assert_close(
            deform_conv2d(input, offset, weight, *options),
            loop(input, offset, torch.ones_like(mask), weight, 0 * bias, *options),
        )

    def test_results_and_gradients_are_torchvisions(self):
        theirs = pytest.importorskip("torchvision.ops").deform_conv2d
        leaves = [each.requires_grad_() for each in tensors(2, 40, (9, 11), 2, 2)]
        input, offset, mask, weight, bias = leaves
        results = (
            modulated_deform_conv2d(*leaves, 1, 1, 1, 2, 2),
            theirs(input, offset, weight, bias, padding=1, mask=mask),
        )
        upstream = torch.randn_like(results[0])
        assert_close(*([each, *torch.autograd.grad(each, leaves, upstream)] for each in results))

    def test_a_batch_of_80_with_no_offsets_is_conv2d(self):
        input, offset, _, weight, _ = tensors(images=80)
        assert_close(
            deform_conv2d(input, 0 * offset, weight, padding=1), torch.conv2d(input, weight, padding=1)
        )

    def test_a_sample_a_whole_pixel_outside_has_no_offset_gradient(self):
        """Every padded tap of a new Pack lies there, on a kink. This is the side that mmcv takes."""
        offset = torch.zeros(1, 18, 1, 1, requires_grad=True)
        deform_conv2d(torch.ones(1, 1, 1, 1), offset, torch.ones(1, 1, 3, 3), padding=1).backward()
        assert offset.grad.flatten().tolist() == [0] * 8 + [-1, -1] + [0] * 8

    def test_a_larger_offset_and_mask_are_read_flat(self):
        input, offset, mask, weight, bias = tensors()
        larger = torch.randn(2, 27, 9, 11)
        for given, values in ((larger[:, :18], offset), (larger[:, 18:], mask)):
            given.flatten(1)[:, : values[0].numel()] = values.flatten(1)
        assert_close(
            modulated_deform_conv2d(input, larger[:, :18], larger[:, 18:], weight, bias, 1, 1),
            modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1),
        )

    @pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
    def test_an_offset_that_is_not_finite_spoils_its_own_position_and_group_alone(self, value):
        input, offset, mask, weight, bias = tensors(groups=2, deform_groups=2)
        expected = modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1, 1, 2, 2)
        offset[1, 21, 2, 3], expected[1, 3:, 2, 3] = value, math.nan
        assert_close(modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1, 1, 2, 2), expected)

    def test_huge_offsets_sample_zeros(self):
        input, offset, mask, weight, bias = tensors()
        result = modulated_deform_conv2d(input, 1e30 * offset, mask, weight, bias, 1, 1)
        assert torch.equal(result, bias[:, None, None].expand_as(result))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("autocast", [False, True])
    def test_half_features_give_the_float32_result_rounded_once(self, dtype, autocast):
        input, offset, mask, weight, _ = tensors(size=(1, 2100))  # Neither half type counts that far.
        input, weight = input.to(dtype), weight.to(dtype)
        wide = (input.float(), offset, mask, weight.float())
        expected = modulated_deform_conv2d(*wide, padding=1).to(dtype)
        with torch.autocast("cpu", dtype, enabled=autocast):
            result = modulated_deform_conv2d(
                *(wide if autocast else (input, offset, mask, weight)), padding=1
            )
        assert result.dtype == dtype and torch.equal(result, expected)

    def test_the_result_has_the_memory_format_of_the_input(self):
        input, offset, _, weight, _ = tensors()
        for memory_format in (torch.contiguous_format, torch.channels_last):
            result = deform_conv2d(input.contiguous(memory_format=memory_format), offset, weight, 1, [1, 1])
            assert result.is_contiguous(memory_format=memory_format)


def check_the_far_end_of_a_huge_input(device):
    """The host maps the memory and touches two pages of it."""
    side = 11600
    input = torch.empty(1, side, side, 16, dtype=torch.bfloat16, device=device).permute(0, 3, 1, 2)
    assert input.numel() > 2**31
    input[..., -2:, -2:] = 3
    offset = torch.full((1, 2, 1, 1), side - 1.5, device=device)
    assert deform_conv2d(input, offset, input.new_ones(1, 16, 1, 1), stride=side).item() == 48


def test_more_than_two_to_the_31_elements():
    check_the_far_end_of_a_huge_input("cpu")


@pytest.mark.parametrize("pack", PACKS)
class TestPacks:
    def test_a_new_one_is_a_plain_convolution(self, pack):
        layer, x = pack(4, 6, (3, 2), 2, 2, 2, 2, 2), torch.randn(2, 4, 7, 8)
        scale = 1 if pack is DeformConv2dPack else 0.5
        assert_close(layer(x), scale * torch.conv2d(x, layer.weight, None, 2, 2, 2, 2))

    def test_an_input_smaller_than_the_kernel_is_as_if_padded(self, pack):
        layer, x = pack(4, 6, 3, padding=1), torch.randn(2, 4, 1, 2)
        nn.init.normal_(layer.conv_offset.weight, std=0.3)
        assert_close(layer(x), layer(nn.functional.pad(x, (0, 1, 0, 2)))[..., :1, :2])

    def test_with_no_images_every_parameter_gets_a_zero_gradient(self, pack):
        layer = pack(4, 6, 3)
        result = layer(torch.empty(0, 4, 5, 5))
        result.sum().backward()
        assert result.shape == (0, 6, 3, 3)
        assert all(not each.grad.any() for each in layer.parameters())

    def test_it_takes_the_old_name_of_deform_groups(self, pack):
        assert pack(4, 6, 3, deformable_groups=2).deform_groups == 2
        with pytest.raises(TypeError, match="deformable_groups is an older name of deform_groups"):
            pack(4, 6, 3, deformable_groups=2, deform_groups=4)

    def test_groups_that_do_not_divide_are_refused(self, pack):
        with pytest.raises(ValueError, match="groups must divide the 6 output channels, got 4"):
            pack(4, 6, 3, groups=4)


def test_the_modules_have_the_keys_of_mmcv():
    assert list(DeformConv2d(4, 6, 3).state_dict()) == ["weight"]
    assert list(ModulatedDeformConv2d(4, 6, 3).state_dict()) == ["weight", "bias"]
    for layer, channels in (
        (DeformConv2dPack(4, 6, 3), 18),
        (ModulatedDeformConv2dPack(4, 6, 3, bias=False), 27),
    ):
        assert {key: value.shape for key, value in layer.state_dict().items()} == {
            "weight": (6, 4, 3, 3),
            "conv_offset.weight": (channels, 4, 3, 3),
            "conv_offset.bias": (channels,),
        }


def test_the_plain_module_refuses_a_bias():
    with pytest.raises(ValueError, match="bias must be False, got True"):
        DeformConv2d(4, 6, 3, bias=True)


def test_the_modulated_pack_splits_its_prediction_into_offsets_then_a_mask():
    layer, x = ModulatedDeformConv2dPack(4, 6, 3, padding=1, deform_groups=2), torch.randn(2, 4, 5, 6)
    nn.init.normal_(layer.conv_offset.weight, std=0.3)
    predicted = layer.conv_offset(x)
    offset, mask = predicted[:, :36], predicted[:, 36:].sigmoid()
    assert_close(layer(x), modulated_deform_conv2d(x, offset, mask, layer.weight, layer.bias, 1, 1, 1, 1, 2))
    layer.init_weights()
    assert not layer.conv_offset.weight.any()
