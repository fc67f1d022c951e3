"""Pooling over a pyramid, whose levels share the Triton kernels of RoIAlign."""

import pytest
import torch

import mmops
from mmops.ops import pyramid_roi_align
from mmops.testing import assert_close
from tests.cuda.device import on_cuda, with_gpu
from tests.cuda.kernels import triton_ops
from tests.cuda.test_pooling import needs_compiler, planar_maps, random_rois

SCALES, MIN_SIZES = (1, 1 / 2, 1 / 4), (3, 6)


def trained(levels, rois, offset, backend):
    leaves = [each.detach().requires_grad_() for each in (*levels, offset)]
    with mmops.use_backend(backend):
        pooled = pyramid_roi_align(leaves[:-1], rois, 3, SCALES, offset=leaves[-1], min_sizes=MIN_SIZES)
    return pooled.detach(), torch.autograd.grad(pooled, leaves, pooled.detach())


def inputs(device, nhwc_levels=()):
    """The RoIs are sorted by size, so that some tiles have no bin of a level."""
    levels = [torch.randn(2, 19, 12 >> n, 16 >> n, device=device) for n in range(3)]
    for number in nhwc_levels:
        levels[number] = levels[number].contiguous(memory_format=torch.channels_last)
    rois = random_rois("roi_align", 40, 2, 12, 16)
    rois = rois[(rois[:, 3:] - rois[:, 1:3]).prod(1).argsort()]
    return levels, rois.to(device), torch.randn(40, 2, 3, 3, device=device)


@pytest.mark.parametrize(("read_in_place", "nhwc_levels"), [(False, ()), (True, (0,)), (True, (1, 2))])
@on_cuda
def test_levels_of_any_format_share_one_result(device, read_in_place, nhwc_levels):
    torch.manual_seed(0)
    given = inputs(device, nhwc_levels)
    with planar_maps(read_in_place):
        assert_close(trained(*given, "cuda"), trained(*given, "reference"))


@needs_compiler
def test_the_launches_depend_on_no_values():
    """Meta tensors have none, so a wait for the host would raise."""
    from tests.cuda.compiler import variants_of_call

    op = triton_ops()["pyramid_roi_align"]
    levels, rois, _ = inputs("meta")
    names = [each.function.__name__ for each in variants_of_call(op, op.normalise(levels, rois, 3, SCALES))]
    assert names == ["_pool"] * 3 + ["_spread_gradient"] * 6  # Fast, and deterministic.


@with_gpu
def test_it_is_captured_in_a_graph():
    given, graph = inputs("cuda"), torch.cuda.CUDAGraph()
    trained(*given, "cuda")
    with torch.cuda.graph(graph):
        captured = trained(*given, "cuda")
    given[1].copy_(given[1].flip(0))
    graph.replay()
    assert_close(captured, trained(*given, "reference"))
