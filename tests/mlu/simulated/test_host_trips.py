import pytest
import torch

import mmops
from mmops.backends.reference.roi_align import roi_align as reference
from mmops.ops import roi_align
from mmops.testing import assert_close, temporary_backend

MLU = torch.device("mlu:1")
INPUT, ROIS = torch.arange(32.0).view(1, 2, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])


def test_a_kernel_that_asks_for_the_host_gets_it_and_results_come_back():
    backend, seen = mmops.Backend("staged", "mlu", priority=5), []

    @backend.kernel("roi_align", dtypes=torch.float32, memory_format=torch.channels_last, device="cpu")
    def kernel(input, rois, *options):
        seen.extend([input, rois])
        return reference(input, rois, *options)

    @kernel.backward()
    def backward(grad_output, input, rois, *options):
        seen.append(grad_output)
        return torch.full_like(input, 3)

    input, rois = INPUT.half().to(MLU).requires_grad_(), ROIS.to(MLU)
    with temporary_backend(backend):
        steps = mmops.explain("roi_align", input, rois, 2).conversions
        result = roi_align(input, rois, 2)
        result.sum().backward()
    assert [(each.device.type, each.dtype) for each in seen] == [("cpu", torch.float32)] * 3
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert {"input: mlu:1 -> cpu", "rois: mlu:1 -> cpu", "result: cpu -> mlu:1"} <= set(steps)
    assert result.device == input.grad.device == MLU
    assert_close([result, input.grad], [roi_align(INPUT.half(), ROIS, 2), torch.full_like(input, 3)])


def test_a_host_backend_is_never_used_unasked():
    assert mmops.explain("roi_align", INPUT.double().to(MLU), ROIS.to(MLU), 2).backend == "reference"
    with mmops.use_backend("cpu"), pytest.raises(mmops.NoKernelError, match="serves cpu tensors, not mlu"):
        roi_align(INPUT.to(MLU), ROIS.to(MLU), 2)


@pytest.mark.parametrize("elsewhere", ["cpu", "mlu:0"])
def test_a_result_on_another_device_names_the_backend(elsewhere):
    backend = mmops.Backend("careless", "mlu", priority=5)
    backend.kernel("roi_align")(lambda *args: reference(*args).to(elsewhere))
    message = f"'careless'.* on device mlu:1, got {elsewhere}"
    with temporary_backend(backend), pytest.raises(mmops.KernelResultError, match=message):
        roi_align(INPUT.to(MLU), ROIS.to(MLU), 2)
