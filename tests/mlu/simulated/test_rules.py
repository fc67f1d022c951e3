"""What the MLU backend converts, and what it refuses."""

import pytest
import torch

import mmops
from mmops.ops import roi_align
from mmops.testing import assert_close

MLU = torch.device("mlu:1")


def test_nchw_is_transposed_on_the_device():
    input, rois = torch.randn(1, 3, 4, 4, device=MLU), torch.tensor([[0.0, 0, 0, 3, 3]], device=MLU)
    explanation = mmops.explain("roi_align", input.bfloat16(), rois, 2)
    assert explanation.backend == "mlu"
    assert explanation.conversions == [
        "input: bfloat16 -> float32",
        "input: strides (48, 16, 4, 1) -> channels_last",
        "result: float32 -> bfloat16",
    ]
    nhwc = input.contiguous(memory_format=torch.channels_last)
    assert mmops.explain("roi_align", nhwc.half(), rois, 2).conversions == []
    assert roi_align(input, rois, 2).is_contiguous()
    assert roi_align(nhwc, rois, 2).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("dtype", "mode", "reason"),
    [
        (torch.float64, "avg", "takes float32, float16, and input needs float64"),
        (torch.float32, "max", "'avg'"),
    ],
)
def test_what_it_refuses_follows_the_fallback_policy(dtype, mode, reason):
    input, rois = torch.randn(1, 3, 4, 4, dtype=dtype), torch.tensor([[0.0, 0, 0, 3, 3]])
    args = (input.to(MLU), rois.to(MLU), 2, 1.0, 0, mode)
    before = mmops.set_fallback("error")
    try:
        with pytest.raises(mmops.NoKernelError, match=f"mlu: .*{reason}"):
            roi_align(*args)
        mmops.set_fallback("warn")
        with pytest.warns(mmops.FallbackWarning, match=f"mlu: .*{reason}"):
            result = roi_align(*args)
    finally:
        mmops.set_fallback(before)
    assert result.device == MLU
    assert_close(result, roi_align(input, rois, *args[2:]))


def test_it_refuses_two_to_the_31_elements():
    zero = torch.zeros((), device=MLU)

    def refusal(op, *args):
        return mmops.explain(op, *args).refusals.get("mlu")

    assert refusal("roi_align", zero.expand(1, 1, 1, 2**31 - 1), zero.expand(1, 5), 1) is None
    assert "2^31 elements, and input has" in refusal(
        "roi_align", zero.expand(2, 1, 1, 2**30), zero.expand(1, 5), 1
    )
    many = (zero.expand(1, 2**11, 1, 1), zero.expand(2**10, 5), None, 32)
    assert "2^31 elements, and output has" in refusal("deform_roi_pool", *many)
    assert "2^31 elements" in refusal("nms", zero.expand(2**29, 4), zero.expand(2**29), 0.5)


@pytest.mark.parametrize(
    "call", [roi_align, lambda *args: torch.ops.mmops.roi_align(*args, 1.0, 0, "avg", True)]
)
def test_tensors_on_two_devices_raise(call):
    with pytest.raises(ValueError, match=r"rois must be on device mlu:1 .*got mlu:0"):
        call(torch.ones(1, 1, 4, 4, device=MLU), torch.zeros(1, 5, device="mlu:0"), [2, 2])
