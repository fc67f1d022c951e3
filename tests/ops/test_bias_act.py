"""StyleGAN's activations and convolutions."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from mmops.ops import FusedBiasLeakyReLU, bias_act, conv2d, conv_transpose2d
from mmops.ops.conv2d_gradfix import no_weight_gradients
from mmops.testing import assert_close

FORMULAS = {
    "linear": lambda x: x,
    "relu": lambda x: max(x, 0) * 2**0.5,
    "lrelu": lambda x: max(x, x / 5) * 2**0.5,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "selu": lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * math.expm1(x)),
    "softplus": lambda x: math.log1p(math.exp(x)),
    "swish": lambda x: x / (1 + math.exp(-x)) * 2**0.5,
}


@pytest.mark.parametrize("act", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_against_the_formula(device, act, dtype):
    input, bias = torch.randn(4, 3, 2).to(dtype).permute(2, 1, 0), torch.randn(3)
    expected = (input.double() + bias[:, None]).apply_(FORMULAS[act]).clamp(-2, 2)
    actual = bias_act(input.to(device), bias.to(device), act=act, clamp=2)
    assert actual.dtype == dtype
    assert_close(actual, expected, check_dtype=False)


@pytest.mark.parametrize("act", FORMULAS)
@pytest.mark.parametrize(("alpha", "gain"), [(None, None), (-0.5, 2), (0.1, -3)])
def test_first_and_second_derivatives(act, alpha, gain):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (2,)]]

    def function(input, bias):
        return bias_act(input, bias, 0, act, alpha, gain, 1.5)

    assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


def test_a_negative_gain_comes_after_the_activation_and_no_input_changes():
    input = torch.tensor([[-1.0, 2]])
    assert bias_act(input, act="lrelu", alpha=0.5, gain=-2).tolist() == [[1, -4]]
    assert bias_act(input, act="relu", gain=1).tolist() == [[0, 2]] and input.tolist() == [[-1, 2]]


def test_the_module_and_an_empty_batch():
    layer = FusedBiasLeakyReLU(2, 0.5, 2)
    layer.load_state_dict({"bias": torch.tensor([1.0, -3])})
    assert layer(torch.ones(1, 2)).tolist() == [[4, -2]]
    layer(torch.ones(0, 2, 4, 4)).sum().backward()
    assert layer.bias.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(2)}, r"bias must have shape \(3,\)"),
        ({"bias": torch.ones(3), "dim": 2}, "dim must be at most 1"),
        ({"act": "gelu"}, "act must be one of"),
        ({"clamp": -1}, "clamp must be at least 0"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        bias_act(torch.ones(2, 3), **options)


def test_convolutions_are_adjoint_and_serve_a_gradient_penalty():
    image, weight = (torch.randn(2, 2, n, n, dtype=torch.float64, requires_grad=True) for n in (5, 3))
    convolved = conv2d(image, weight, None, 2, 1)
    with no_weight_gradients():
        (gradient,) = torch.autograd.grad(convolved, image, convolved, create_graph=True)
    transposed = conv_transpose2d(convolved, weight, None, 2, 1)
    assert_close(gradient, transposed)
    penalties = [each.square().sum() for each in (gradient, transposed)]
    assert_close(*[torch.autograd.grad(each, weight, retain_graph=True) for each in penalties])
