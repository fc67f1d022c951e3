"""The MLU backend keeps Cambricon's rules, and refuses what they exclude."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmops
from mmops.backends.mlu import _tiles
from mmops.backends.mlu.deform_roi_pool import deform_roi_pool as deform_kernel
from mmops.backends.mlu.deform_roi_pool import deform_roi_pool_backward
from mmops.backends.mlu.nms import batched_nms as nms_kernel
from mmops.ops import roi_align
from mmops.testing import assert_close

MLU = torch.device("mlu:1")

# Listed in torch_mlu's codegen/mlu_functions.yaml, in or out of place, so that they run on the device.
ON_THE_DEVICE = """
    _local_scalar_dense _unsafe_view abs add all amin any arange bitwise_and bitwise_not bitwise_or cat ceil
    clamp clone copy div eq floor ge gt index index_add index_select isnan le lt masked_fill max maximum
    minimum mul ne neg repeat rsub sort sub sum triu view where
"""
# torch makes these of views, `empty`, `fill_`, `copy_` and `cat` on every device.
GENERIC = """
    _to_copy alias detach empty_like expand fill full_like lift_fresh new_zeros ones_like permute
    scalar_tensor select slice split stack t unbind unsqueeze zeros_like
"""


class Calls(TorchDispatchMode):
    """Records each operation's name, the tensors that it took, and what it returned."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
        self.seen.append((func.overloadpacket.__name__.rstrip("_"), tensors, result))
        return result


@pytest.fixture(scope="module")
def calls():
    torch.manual_seed(0)
    input = torch.randn(1, 300, 40, 40).half().contiguous(memory_format=torch.channels_last).to(MLU)
    rois = torch.tensor([[0, 1, 2, 9, 11]] * 50 + [[0, 0, 0, 90, 90]], dtype=torch.float32, device=MLU)
    offset, boxes = torch.randn(51, 2, 3, 3, device=MLU), torch.rand(200, 4, device=MLU).sort(1).values
    labels = torch.zeros(200, dtype=torch.int64, device=MLU)
    with Calls() as recorded:
        for ratio in (0, 2):
            args = (input, rois, offset, [3, 3], 1.0, ratio, 0.1)
            deform_roi_pool_backward(deform_kernel(*args), *args, needs_grad=(True, True))
            nms_kernel(boxes, boxes[:, 0].contiguous(), labels, 0.5, 0, ratio / 10, -1)
    return recorded.seen


def test_kernels_use_only_operations_that_torch_mlu_has(calls):
    assert {name for name, _, _ in calls} - {*ON_THE_DEVICE.split(), *GENERIC.split()} == set()


def test_only_counts_go_to_the_host(calls):
    for name, tensors, result in calls:
        if any(each.is_mlu for each in tensors) and (not torch.is_tensor(result) or result.is_cpu):
            is_view = name in ("split", "unbind", "sort")
            assert is_view or (not tensors[0].is_floating_point() and tensors[0].numel() <= 2 * 51), name


def test_indices_are_int32_and_nothing_is_float64(calls):
    indices = [tensors[1] for name, tensors, _ in calls if name in ("index_select", "index_add")]
    assert {each.dtype for each in indices} == {torch.int32}
    assert torch.float64 not in {each.dtype for _, tensors, _ in calls for each in tensors}


def test_a_launch_loads_no_more_than_the_cores_hold(calls):
    loads = [out for name, _, out in calls if name == "index_select" and out.dtype == torch.float16]
    assert {each.shape[1] for each in loads} == {128, 44}
    room = _tiles.CORES * _tiles.ON_CHIP_BYTES
    assert room / 2 < max(2 * 4 * each.numel() for each in loads) <= room


def test_every_planned_tile_fits_a_core():
    sides = (1, 2, 7, 33, 256, 5000)
    for rows, columns, channels in itertools.product(sides, sides, (1, 33, 128, 129, 10**5)):
        tile = _tiles.plan_pooling(rows, columns, channels)
        assert min(tile) >= 1
        assert 2 * 4 * tile.bins * tile.rows * tile.columns * tile.channels <= tile.nbytes <= 384 * 1024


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
