"""Random calls of the deformable convolutions, for tests that compare backends."""

import math
import random

import torch

import mmops
from mmops.ops import deform_conv2d, modulated_deform_conv2d
from mmops.testing import assert_close

HOSTILE = [math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 2.0**31, 0.0, -1.0]


def restrided(tensor, draw):
    return draw.choice(
        [tensor, tensor.contiguous(memory_format=torch.channels_last), tensor.mT.contiguous().mT]
    )


def check_random_call(
    seed, device, widths, longest_side, dtypes=(torch.float32, torch.float32, torch.float64)
):
    """Compare the pinned backend with the reference, in the result and in some of the gradients."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice(dtypes)
    groups, deform_groups = draw.choice([(1, 1), (1, 1), (1, 2), (2, 1), (2, 3), (4, 2), (3, 3)])
    images, channels = draw.randint(1, 3), math.lcm(groups, deform_groups) * draw.choice(widths)
    outputs = groups * draw.choice([1, 5, 6, 16, 49, 70])
    kernel, stride, dilation = ([draw.randint(1, 3) for _ in "yx"] for _ in range(3))
    padding = [draw.randint(0, 3) for _ in "yx"]
    size = [
        max(draw.randint(1, longest_side), d * (k - 1) + 1 - 2 * p)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    input = torch.randn(images, channels, *size, dtype=dtype)
    weight = torch.randn(outputs, channels // groups, *kernel, dtype=dtype)
    upstream = torch.randn_like(torch.conv2d(input, weight, None, stride, padding, dilation, groups))
    shape = (images, deform_groups * math.prod(kernel), *upstream.shape[2:])
    mask = torch.randn(shape, dtype=dtype)
    offset = torch.randn_like(mask.repeat(1, 2, 1, 1)) * draw.choice([0, 0.5, 3])
    for _ in range(draw.choice([0, 0, 4])):
        offset.view(-1)[draw.randrange(offset.numel())] = draw.choice(HOSTILE)
    input, offset, mask, weight, upstream = (
        restrided(each.to(device), draw) for each in (input, offset, mask, weight, upstream)
    )
    bias = torch.randn(outputs, dtype=dtype).to(device)
    function, tensors = draw.choice(
        [
            (deform_conv2d, [input, offset, weight]),
            (modulated_deform_conv2d, [input, offset, mask, weight, bias]),
        ]
    )
    leaves = [each.requires_grad_() for each in draw.choice([tensors, tensors, [draw.choice(tensors)]])]

    def outcome():
        result = function(*tensors, stride, padding, dilation, groups, deform_groups)
        return result, torch.autograd.grad(result, leaves, upstream)

    actual = outcome()
    with mmops.use_backend("reference"):
        assert_close(actual, outcome())
