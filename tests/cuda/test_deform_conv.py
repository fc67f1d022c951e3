"""What the conformance samples are too small to show of the Triton convolutions."""

from unittest import mock

import pytest
import torch

import mmops
from mmops.ops import modulated_deform_conv2d
from mmops.testing import assert_close
from tests.cuda.device import on_cuda
from tests.cuda.kernels import triton_ops
from tests.ops.random_deform_conv import check_random_call
from tests.ops.test_deform_conv import check_the_far_end_of_a_huge_input

from tests.cuda.compiler import variants_of_call  # isort: skip  # After the skip for an absent Triton.


@pytest.mark.parametrize("seed", range(8))
@on_cuda
def test_random_calls_in_several_chunks(device, seed):
    with mock.patch("mmops.backends.cuda._convolution.columns._CHUNK_BYTES", 4000):
        check_random_call(seed, device, widths=[1, 3, 8], longest_side=5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_cuda
def test_halves_in_several_chunks_need_no_product_into_another_dtype(device, dtype):
    """`bmm(out_dtype=)` raises on ROCm, below sm_80 and with `allow_fp16_accumulation`."""
    torch.manual_seed(0)
    input, weight, upstream = (
        torch.randn(shape).to(dtype) for shape in [(2, 8, 6, 7), (4, 8, 3, 3), (2, 4, 6, 7)]
    )
    tensors = input, torch.randn(2, 18, 6, 7), torch.rand(2, 9, 6, 7), weight

    def gradients(leaves):
        result = modulated_deform_conv2d(*(each.requires_grad_() for each in leaves), padding=1)
        return torch.autograd.grad(result, leaves, upstream.to(result))

    def refusing(left, right, *out_dtype, out):
        if out_dtype:
            raise RuntimeError("a product of halves into float32 is not supported")
        return product(left, right, out=out)

    with mmops.use_backend("reference"):
        expected = gradients([each.double() for each in tensors])
    product = torch.bmm
    with (
        mock.patch("mmops.backends.cuda._convolution.columns._CHUNK_BYTES", 4000),
        mock.patch("torch.bmm", refusing),
    ):
        actual = gradients([each.to(device) for each in tensors])
    assert_close(actual, expected, check_dtype=False)


@on_cuda
def test_the_exact_gradient_when_every_sample_falls_on_one_pixel(device):
    input = torch.ones(1, 1, 16, 16, device=device, requires_grad=True)
    offset = -torch.stack(torch.meshgrid(*[torch.arange(16.0, device=device)] * 2, indexing="ij"))[None]
    mask, weight = torch.full_like(input, 32), input.new_full((16, 1, 1, 1), 64)
    result = modulated_deform_conv2d(input, offset, mask, weight)
    torch.use_deterministic_algorithms(True)
    try:
        result.backward(torch.full_like(result, 128))
    finally:
        torch.use_deterministic_algorithms(False)
    assert input.grad[0, 0, 0, 0] == input.grad.sum() == 256 * 32 * 16 * 64 * 128


@on_cuda
def test_more_than_two_to_the_31_elements(device):
    check_the_far_end_of_a_huge_input(device)


def variants(images, channels, height, width):
    shapes = [(images, each, height, width) for each in (channels, 18, 9)] + [(8, channels, 3, 3)]
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    op = triton_ops()["modulated_deform_conv2d"]
    return variants_of_call(op, op.normalise(*tensors, padding=1))


def test_a_new_image_size_or_batch_compiles_nothing():
    assert set(variants(2, 64, 32, 48)) == set(variants(1, 64, 1, 7)) == set(variants(3, 64, 201, 333))


def test_64_bit_indices_compile():
    large = {each for each in variants(9, 256, 1000, 1000) if "columns" in each.function.__name__}
    assert len(large) == 3
    for variant in large:
        assert "'INDEX': triton.language.int64" in str(variant)
        variant.compile(80)
