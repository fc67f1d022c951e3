"""Every op that MMDetection calls is served on a GPU."""

from unittest import mock

import pytest
import torch

import mmops
from mmops._core import registry, select
from mmops.testing import Make, assert_close
from mmops.testing.sample import inputs_of
from tests.cuda.device import on_cuda

# By its imports of mmcv.ops, and the types that its configs name. Its other ops are plain torch.
MMDETECTION = """
    batched_nms carafe deform_conv2d deform_roi_pool modulated_deform_conv2d multi_scale_deform_attn nms
    nms_match roi_align roi_pool sigmoid_focal_loss soft_nms
"""


@pytest.mark.parametrize("name", MMDETECTION.split())
@on_cuda
def test_each_sample_has_a_kernel_and_a_backward(device, name):
    op, served = registry.get_op(name), 0
    for dtype in inputs_of(name).dtypes:
        for sample in inputs_of(name).build_samples(Make(device, dtype)).values():
            try:
                args = op.normalise(*sample.args, **sample.kwargs)
            except ValueError:  # It is answered without a kernel.
                continue
            route, refusals = select.choose(op, args, "cuda")
            assert route is not None, refusals
            assert not op.differentiable or any(each.deterministic for each in route.kernel.backwards)
            served += 1
    assert served


@pytest.mark.parametrize("name", ["soft_nms", "nms_match"])
@on_cuda
def test_serial_ops_run_the_cpu_kernel_on_the_host(device, name):
    op = registry.get_op(name)
    sample = next(iter(inputs_of(name).build_samples(Make(device, torch.float32)).values()))
    assert registry.get_backend("cuda").find_kernel(op).device == "cpu"
    assert op.waits_for_host
    kernel, function = registry.get_backend("cpu").find_kernel(op), getattr(mmops.ops, name)
    with mock.patch.object(kernel, "function", wraps=kernel.function) as on_host:
        actual = function(*sample.args, **sample.kwargs)
    on_host.assert_called_once()
    with mmops.use_backend("reference"):
        assert_close(actual, function(*sample.args, **sample.kwargs))


@on_cuda
def test_without_the_cpu_backend_they_say_so(device):
    host = registry.get_backend("cpu")
    with mock.patch.multiple(host, _asked=True, _reason="Numba is broken"):
        refusals = mmops.explain("nms_match", torch.ones(2, 5, device=device), 0.5).refusals
    assert refusals["cuda"] == "needs the cpu backend, which is unavailable: Numba is broken"
