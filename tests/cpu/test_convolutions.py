"""The CPU kernels of the deformable convolutions and CARAFE, against the reference."""

import math
import random

import pytest
import torch

import mmops
from mmops.bench.measure import scratch_mb
from mmops.ops import carafe, modulated_deform_conv2d
from mmops.testing import assert_close
from tests.ops.random_deform_conv import check_random_call, restrided


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def result_and_gradients(backend, function, tensors, *options):
    with mmops.use_backend(backend):
        result = function(*(each.requires_grad_() for each in tensors), *options)
    upstream = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    return result, torch.autograd.grad(result, tensors, upstream)


def convolution(images, channels, *size):
    shapes = [(images, each, *size) for each in (channels, 18, 9)] + [(24, channels, 3, 3), (24,)]
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("seed", range(80))
def test_random_convolutions(seed):
    with mmops.use_backend("cpu"):
        check_random_call(seed, "cpu", widths=[1, 3, 8, 16, 17, 48, 80], longest_side=20)


@pytest.mark.parametrize("seed", range(40))
def test_random_carafe(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype, groups = draw.choice([torch.float32, torch.float64]), draw.randint(1, 3)
    window, scale = draw.choice([1, 3, 5, 7]), draw.randint(1, 3)
    images, height, width = draw.randint(1, 2), draw.randint(1, 19), draw.randint(1, 19)
    features = torch.randn(images, groups * draw.choice([1, 16, 17, 64, 70]), height, width, dtype=dtype)
    masks = torch.randn(images, groups * window**2, height * scale, width * scale, dtype=dtype)
    for tensor in draw.choice([[], [features], [masks]]):
        tensor.view(-1)[draw.randrange(tensor.numel())] = math.nan
    call = (carafe, [restrided(features, draw), restrided(masks, draw)], window, groups, scale)
    assert_close(result_and_gradients("cpu", *call), result_and_gradients("reference", *call))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_is_right_and_repeats_every_bit(set_threads, threads):
    calls = [
        (modulated_deform_conv2d, convolution(1, 80, 19, 23), 1, 1),
        (carafe, [torch.randn(1, 70, 23, 19), torch.rand(1, 25, 46, 38)], 5, 1, 2),
    ]
    for call in calls:
        expected = result_and_gradients("reference", *call)
        set_threads(threads)
        first = result_and_gradients("cpu", *call)
        assert_close(first, expected)
        assert_close(result_and_gradients("cpu", *call), first, rtol=0, atol=0)


def test_a_channels_last_input_is_not_copied_and_no_column_matrix_is_held(set_threads):
    set_threads(2)
    input, *others = convolution(1, 256, 200, 200)
    input = input.contiguous(memory_format=torch.channels_last)
    modulated_deform_conv2d(input, *others, 1, 1)
    used = scratch_mb(lambda: modulated_deform_conv2d(input, *others, 1, 1), input.device)
    if used is None:
        pytest.skip("this system does not tell a process's peak memory")
    assert used < input.nbytes / 4e6
