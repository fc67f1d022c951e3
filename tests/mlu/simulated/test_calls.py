"""The torch calls that the kernels make: which, how many, and how often they wait for the device."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmops
from mmops.backends.mlu import _vendor
from mmops.backends.mlu import deform_conv as convolution
from mmops.backends.mlu import deform_roi_pool as deform
from mmops.backends.mlu import nms as suppression
from mmops.backends.mlu import roi_align as align
from mmops.backends.mlu._pooling import windows

MLU = torch.device("mlu:1")

# Listed in torch_mlu's codegen/mlu_functions.yaml, in or out of place, so that they run on the device.
ON_THE_DEVICE = """
    _local_scalar_dense _unsafe_view abs add all any arange bitwise_and bitwise_left_shift bitwise_not
    bitwise_or cat ceil clamp clone copy cumsum div eq floor floor_divide ge gt index index_add index_select
    isnan le lt masked_fill maximum minimum mul ne neg repeat repeat_interleave rsub sort sub sum view where
"""
VENDOR = "roi_align _roi_align_backward nms deform_conv2d _deform_conv2d_backward"
# torch makes these of views, `empty`, `fill_`, `copy_` and `cat` on every device.
GENERIC = """
    _to_copy alias detach expand full_like new_full new_zeros ones_like permute scalar_tensor select slice
    stack t unbind unsqueeze zeros_like
"""


class Call(NamedTuple):
    name: str
    inputs: list
    results: list

    @property
    def waits(self):
        """It brings a value to the host, or a size that depends on the values."""
        if self.name == "nms" or (self.name == "index" and self.inputs[1].dtype == torch.bool):
            return True
        return not any(torch.is_tensor(each) and each.is_mlu for each in self.results)


class Recorded(TorchDispatchMode):
    """Records each operation that takes or returns a tensor on the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs, results = [each for each in tree_leaves(args) if torch.is_tensor(each)], tree_leaves(result)
        if any(torch.is_tensor(each) and each.is_mlu for each in (*inputs, *results)):
            self.calls.append(Call(func.overloadpacket.__name__.rstrip("_"), inputs, results))
        return result


def calls_of(function, *args, **keywords):
    with Recorded() as recorded:
        function(*args, **keywords)
    return recorded.calls


def waits(calls):
    return sum(each.waits for each in calls)


def pooling_calls(kind, count, ratio=0, channels=8):
    """Return those of forward and of backward, for RoIs of 4 to 28 pixels a side."""
    torch.manual_seed(0)
    input = torch.randn(2, 50, 84, channels).half().to(MLU).permute(0, 3, 1, 2)
    corner = torch.rand(count, 2) * 20
    rois = torch.cat([torch.randint(2, (count, 1)), corner, corner + 4 + 24 * torch.rand(count, 2)], dim=1)
    if kind == "off the map":
        rois[0, 1:] = torch.tensor([-9, -9, 60, 90])
    upstream = torch.randn(count, 7, 7, channels).half().to(MLU).permute(0, 3, 1, 2)
    if kind == "deformed":
        args = (input, rois.to(MLU), torch.randn(count, 2, 7, 7, device=MLU), (7, 7), 1.0, ratio, 0.1)
        backward = calls_of(deform.deform_roi_pool_backward, upstream, *args, needs_grad=(True, True))
        return calls_of(deform.deform_roi_pool, *args), backward
    args = (input, rois.to(MLU), (7, 7), 1.0, ratio, "avg", True)
    return calls_of(align.roi_align, *args), calls_of(align.roi_align_backward, upstream, *args)


def nms_calls(count, by_class, score_threshold=0.0):
    torch.manual_seed(0)
    corner = torch.rand(count, 2, device=MLU) * 100
    boxes, labels = torch.cat([corner, corner + 20], dim=1), torch.randint(80, (count,), device=MLU)
    kernel, tensors = (suppression.batched_nms, [labels]) if by_class else (suppression.nms, [])
    return calls_of(kernel, boxes, torch.rand(count, device=MLU), *tensors, 0.5, 0, score_threshold, -1)


def convolution_calls():
    input, offset, mask = (torch.randn(2, channels, 5, 5, device=MLU) for channels in (4, 18, 9))
    args = (input, offset, mask, torch.randn(4, 4, 3, 3, device=MLU), None, (1, 1), (1, 1), (1, 1), 1, 1)
    backward = calls_of(convolution.modulated_deform_conv2d_backward, input, *args)
    return calls_of(convolution.modulated_deform_conv2d, *args), backward


@pytest.fixture(scope="module")
def every_call():
    kinds = ("on the map", "off the map", "deformed")
    lists = [calls for kind in kinds for ratio in (0, 2) for calls in pooling_calls(kind, 9, ratio)]
    lists += [nms_calls(50, by_class, threshold) for by_class in (False, True) for threshold in (0.0, 0.2)]
    return [each for calls in (*lists, *convolution_calls()) for each in calls]


def test_kernels_use_only_operations_that_torch_mlu_has(every_call):
    names = {each.name for each in every_call}
    assert names - {*ON_THE_DEVICE.split(), *GENERIC.split()} == {*VENDOR.split()}


def test_only_counts_and_bits_go_to_the_host(every_call):
    fetched = [each for each in every_call if each.waits and each.name not in ("index", "nms")]
    assert {each.inputs[0].dtype for each in fetched} == {torch.int32, torch.uint8, torch.bool}


def test_indices_are_int32_and_nothing_is_float64(every_call):
    indices = [each.inputs[1] for each in every_call if each.name in ("index_select", "index_add")]
    assert {each.dtype for each in indices} == {torch.int32}
    assert torch.float64 not in {tensor.dtype for each in every_call for tensor in each.inputs}


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(
    ("kind", "most_calls", "adaptive_waits", "fixed_waits"),
    [("on the map", 35, 1, 1), ("off the map", 400, 2, 1), ("deformed", 400, 1, 0)],
)
def test_the_calls_of_pooling_do_not_grow_with_the_rois(kind, most_calls, adaptive_waits, fixed_waits, ratio):
    for few, many in zip(pooling_calls(kind, 4, ratio), pooling_calls(kind, 256, ratio), strict=True):
        assert len(few) == len(many) <= most_calls
        assert waits(many) == (fixed_waits if ratio else adaptive_waits)
        assert any("roi_align" in each.name for each in many) == (kind == "on the map")


def test_chunks_bound_the_memory_and_add_no_wait(monkeypatch):
    monkeypatch.setattr(windows, "CHUNK_ELEMENTS", 2**19)
    for calls in pooling_calls("deformed", 16, channels=128):
        loads = [each.results[0].numel() for each in calls if each.name == "index_select"]
        assert 2**18 < max(loads) <= 2**19 < sum(loads)
        assert waits(calls) == 1


@pytest.mark.parametrize("score_threshold", [0.0, 0.2])
@pytest.mark.parametrize("by_class", [False, True])
def test_the_calls_of_nms_do_not_grow_with_the_boxes(by_class, score_threshold):
    few, many = (nms_calls(count, by_class, score_threshold) for count in (20, 1000))
    assert len(few) == len(many) <= 100
    assert waits(many) == 1 + (score_threshold > 0)
    assert any(each.name == "nms" for each in many) != by_class


def test_a_convolution_never_waits():
    assert [waits(calls) for calls in convolution_calls()] == [0, 0]


def test_without_the_vendors_kernels_only_the_convolutions_fall_back(monkeypatch):
    assert _vendor.has_kernel("nms")
    assert not _vendor.has_kernel("roi_pool")
    assert not _vendor.has_kernel("an_op_that_torchvision_lacks")
    monkeypatch.setattr(_vendor, "has_kernel", lambda name: False)
    for calls in (*pooling_calls("on the map", 4), nms_calls(20, False)):
        assert not {each.name for each in calls} & {*VENDOR.split()}
        assert waits(calls) == 1
    tensors = [torch.ones(1, channels, 1, 1, device=MLU) for channels in (1, 2, 1)]
    assert "needs torchvision" in mmops.explain("deform_conv2d", *tensors).refusals["mlu"]
