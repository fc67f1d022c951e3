import itertools

import pytest
import torch
from torch.testing import assert_close

from mmops.ops import CrissCrossAttention


@pytest.fixture
def module():
    torch.manual_seed(0)
    module = CrissCrossAttention(16).double()
    module.gamma.scale.data.fill_(0.7)
    return module


def criss_cross_loop(module, x):
    query, key, value = module.query_conv(x), module.key_conv(x), module.value_conv(x)
    result = x.clone()
    for y, column in itertools.product(range(x.shape[2]), range(x.shape[3])):
        cross = torch.zeros(x.shape[2:], dtype=torch.bool)
        cross[y, :] = cross[:, column] = True
        weights = (query[:, :, y, column, None] * key[:, :, cross]).sum(1, keepdim=True).softmax(2)
        result[:, :, y, column] += module.gamma.scale * (weights * value[:, :, cross]).sum(2)
    return result


@pytest.mark.parametrize("size", [(4, 5), (1, 3), (3, 1), (1, 1)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_matches_a_loop(module, size, memory_format):
    x = (
        torch.randn(2, 16, *size, dtype=torch.float64)
        .contiguous(memory_format=memory_format)
        .requires_grad_()
    )
    actual, expected = module(x), criss_cross_loop(module, x)
    assert_close(actual, expected)
    assert actual.is_contiguous(memory_format=memory_format)
    inputs, grad = [x, *module.parameters()], torch.randn_like(x)
    assert_close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))


def test_starts_as_the_identity():
    x = torch.randn(1, 8, 3, 4)
    assert torch.equal(CrissCrossAttention(8)(x), x)


def test_autocast(module):
    module, x = module.float(), torch.randn(2, 16, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        actual = module(x)
    assert_close(actual, module(x), rtol=0, atol=2e-2)


def test_no_images_give_zero_gradients(module):
    module(torch.zeros(0, 16, 3, 4, dtype=torch.float64)).sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_errors_name_the_cause(module):
    with pytest.raises(ValueError, match="in_channels must be at least 8, got 4"):
        CrissCrossAttention(4)
    with pytest.raises(ValueError, match=r"x must have shape \(N, 16, H, W\), got \(1, 8, 2, 2\)"):
        module(torch.zeros(1, 8, 2, 2))
