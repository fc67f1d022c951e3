"""What only a real GPU can show."""

from unittest import mock

import pytest
import torch

import mmops
from mmops import ops
from mmops.testing import assert_close
from tests.cuda.device import with_gpu
from tests.cuda.test_pooling import OPS, deterministic, plain_call, random_rois

pytestmark = with_gpu


def inputs(op, count=500, side=40, device="cuda"):
    input = torch.randn(2, 64, side, side + 3, device=device, requires_grad=True)
    return input, random_rois(op, count, 2, side, side).to(device)


def trained(op, input, rois, backend="cuda"):
    with mmops.use_backend(backend):
        output = plain_call(op, input, rois, 7)
    return output.detach(), torch.autograd.grad(output, input, output.detach())[0]


def crowd(count, device="cuda"):
    corners = torch.rand(count, 2, device=device) * 10 * count**0.5
    return torch.cat([corners, corners + 20 + 200 * torch.rand_like(corners)], 1), torch.rand(
        count, device=device
    )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_pooling_is_captured_in_a_graph(op, exact):
    input, rois = inputs(op)
    graph = torch.cuda.CUDAGraph()
    with deterministic(exact):
        trained(op, input, rois)
        with torch.cuda.graph(graph):
            captured = trained(op, input, rois)
    rois.copy_(inputs(op)[1])
    graph.replay()
    assert_close(captured, trained(op, input, rois))


@pytest.mark.parametrize("op", OPS)
def test_pooling_waits_for_the_current_stream(op):
    input, rois = inputs(op)
    expected, late = trained(op, input, rois), torch.zeros_like(rois)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        actual = trained(op, input, late.copy_(rois))
    torch.cuda.synchronize()
    assert_close(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch finds no second CUDA device")
def test_tensors_on_a_device_that_is_not_current():
    with torch.cuda.device(0):
        input, rois = inputs("roi_align", device="cuda:1")
        assert_close(trained("roi_align", input, rois), trained("roi_align", input, rois, "reference"))
        assert ops.nms(*crowd(100, "cuda:1"), 0.5)[1].device == input.device
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("op", OPS)
def test_new_sizes_compile_nothing(op):
    trained(op, *inputs(op))
    with mock.patch("triton.knobs.runtime.jit_cache_hook", return_value=False) as compiling:
        for count, side in ((1, 16), (16, 13), (333, 61)):
            trained(op, *inputs(op, count, side))
    compiling.assert_not_called()


@pytest.mark.parametrize("op", OPS)
def test_contended_gradients_are_bit_identical(op):
    input, rois = inputs(op, 2000, 10)
    with deterministic():
        assert_close(trained(op, input, rois), trained(op, input, rois), rtol=0, atol=0)


@pytest.mark.parametrize("count", [4097, 100_000])
def test_nms_of_several_panels(count):
    boxes, scores = crowd(count)
    with mmops.use_backend("reference"):
        expected = ops.nms(boxes, scores, 0.5)
    assert_close(ops.nms(boxes, scores, 0.5), expected)


def test_more_than_2_to_the_31_outputs():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("the GPU has under 20 GB free")
    input = torch.ones(1, 256, 4, 4, dtype=torch.float16, device="cuda", requires_grad=True)
    rois = torch.tensor([[0.0, 1, 1, 3, 3]], device="cuda").repeat(2**31 // (256 * 49) + 9, 1)
    output = ops.roi_align(input, rois, 7)
    assert_close(output[-1], torch.ones_like(output[0]))
    upstream = torch.zeros_like(output)
    upstream[-1] = 1
    assert_close(torch.autograd.grad(output, input, upstream)[0].sum((2, 3)), input.new_full((1, 256), 49))
