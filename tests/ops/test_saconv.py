import pytest
import torch
from torch import nn

from mmops.ops import SAConv2d
from mmops.testing import assert_close


@pytest.fixture(params=[False, True], ids=["dense", "deformable"])
def layer(request):
    return SAConv2d(4, 6, 3, stride=2, padding=1, groups=2, use_deform=request.param)


@pytest.fixture
def plain():
    return nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, bias=False)


@pytest.mark.parametrize("size", [(9, 8), (2, 5), (1, 1)])
def test_loaded_from_a_plain_convolution_it_is_that_convolution(layer, plain, size):
    missing = layer.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert "weight_diff" in missing and not {"weight_gamma", "weight_beta"} & {*missing}
    x = torch.randn(2, 4, *size)
    assert_close(layer(x), plain(x))


def test_the_switch_blends_in_three_times_the_dilation(layer, plain):
    state = {"weight_diff": torch.randn_like(plain.weight), "switch.bias": torch.tensor([0.25])}
    layer.load_state_dict({**plain.state_dict(), **state}, strict=False)
    x = torch.randn(2, 4, 9, 8)
    far = torch.conv2d(x, plain.weight + state["weight_diff"], None, 2, 3, 3, 2)
    assert_close(layer(x), 0.25 * plain(x) + 0.75 * far)


def test_the_contexts_add_means_before_and_after(layer, plain):
    state = {f"{name}_context.weight": torch.eye(n)[..., None, None] for name, n in (("pre", 4), ("post", 6))}
    layer.load_state_dict({**plain.state_dict(), **state}, strict=False)
    x = torch.randn(2, 4, 9, 8)
    inner = plain(x + x.mean((2, 3), keepdim=True))
    assert_close(layer(x), inner + inner.mean((2, 3), keepdim=True))


def test_its_own_checkpoint_keeps_gamma_and_beta(layer):
    state = {key: torch.randn_like(value) for key, value in layer.state_dict().items()}
    layer.load_state_dict(state)
    assert_close(dict(layer.state_dict()), state)


def test_with_no_images_every_parameter_gets_a_zero_gradient(layer):
    result = layer(torch.empty(0, 4, 9, 8))
    result.sum().backward()
    assert result.shape == (0, 6, 5, 4)
    assert all(not each.grad.any() for each in layer.parameters())
