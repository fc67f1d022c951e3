import math
from unittest import mock

import pytest
import torch

import mmops
from mmops.ops import dcnv3, multi_scale_deformable_attn_pytorch
from mmops.testing import assert_close
from tests.cuda.device import on_cuda

LEVELS = [(3, 5), (2, 1)]


def draw(device, queries=9, channels=20, points=3, heads=1):
    torch.manual_seed(queries)
    samples = (1, queries, heads, 2, points)
    drawn = torch.randn(1, 17, heads, channels), torch.rand(*samples, 2) * 1.4 - 0.2, torch.randn(samples)
    return [each.to(device) for each in drawn]


def outcome(inputs, wanted=(0, 1, 2)):
    inputs = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(inputs)]
    output = multi_scale_deformable_attn_pytorch(inputs[0], LEVELS, *inputs[1:])
    upstream = torch.arange(output.numel(), device=output.device).view(output.shape).sin().to(output.dtype)
    return [output, *torch.autograd.grad(output, [inputs[at] for at in wanted], upstream)]


def expected_outcome(*args):
    with mmops.use_backend("reference"):
        return outcome(*args)


@pytest.mark.parametrize("queries, channels, exact", [(33, 1, False), (17, 32, True), (5, 130, False)])
@on_cuda
def test_hostile_locations_and_weights(device, queries, channels, exact):
    inputs = _, locations, weights = draw(device, queries, channels)
    hostile = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 0, 1], device=device)
    locations.view(-1)[torch.randperm(locations.numel())[:8]] = hostile
    weights.view(-1)[[3, 20]] = torch.tensor([math.nan, 0], device=device)
    torch.use_deterministic_algorithms(exact)
    try:
        actual = outcome(inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(actual, expected_outcome(inputs))


@on_cuda
def test_the_exact_sum_holds_when_every_sample_hits_one_pixel(device):
    value, locations, weights = draw(device, queries=32, channels=1)
    locations[...] = 0.5
    output = multi_scale_deformable_attn_pytorch(value.requires_grad_(), LEVELS, locations, weights * 0 + 4)
    torch.use_deterministic_algorithms(True)
    try:
        output.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert value.grad.flatten().tolist() == [0] * 7 + [384] + [0] * 7 + [192, 192]


@pytest.mark.parametrize("wide", range(3))
@on_cuda
def test_one_input_in_float64_and_one_gradient(device, wide):
    inputs = [each.double() if at == wide else each for at, each in enumerate(draw(device, points=1))]
    assert_close(outcome(inputs, [wide]), expected_outcome(inputs, [wide]), rtol=1e-4, atol=1e-4)


@on_cuda
def test_64_bit_offsets(device):
    import triton.language as tl

    inputs = draw(device, points=1, heads=2)
    with mock.patch("mmops.backends.cuda.multi_scale_deform_attn.index_type", return_value=tl.int64):
        assert_close(outcome(inputs), expected_outcome(inputs))


@pytest.mark.parametrize(
    "shapes, starts",
    [
        ([[3, 5], [2, 900]], [0, 15]),
        ([[3, 5], [1, 1]], [0, 15]),
        ([[-3, -5], [2, 1]], [0, 15]),
        ([[3, 5], [2, 1]], [0, 16]),
        ([[3, 5], [2, 1]], [-1, 15]),
        ([[17, 1], [2**32, 2**32]], [0, 0]),
    ],
)
@on_cuda
def test_levels_that_do_not_fit_give_nan_and_touch_nothing(device, shapes, starts):
    from mmops.backends.cuda import multi_scale_deform_attn as kernels

    value, *samples = draw(device, points=1)
    call = value, torch.tensor(shapes, device=device), torch.tensor(starts, device=device), *samples
    output = kernels.multi_scale_deform_attn(*call)
    upstream, options = torch.ones_like(output), {"needs_grad": (True,) * 3, "exact": False}
    assert output.isnan().all()
    assert not any(
        each.any() for each in kernels.multi_scale_deform_attn_backward(upstream, *call, **options)
    )


@pytest.mark.parametrize("spread", [0, 1], ids=["on pixels, as a new layer has them", "anywhere"])
@on_cuda
def test_dcnv3(device, spread):
    def results(on):
        leaves = [each.detach().to(on).requires_grad_() for each in drawn]
        output = dcnv3(*leaves, (1, 3), padding=(0, 1))
        return [each.cpu() for each in (output, *torch.autograd.grad(output.square().sum(), leaves))]

    drawn = torch.randn(1, 2, 7, 20), spread * torch.randn(1, 2, 7, 6), torch.randn(1, 2, 7, 3)
    actual = results(device)
    with mmops.use_backend("reference"):
        assert_close(actual, results("cpu"))
