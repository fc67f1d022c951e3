"""The simulated MLU stands in for a device that has no float64, as Apple's MPS."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mmops
from mmops._core import registry
from mmops.cli import main
from mmops.testing import calls
from mmops.testing.sample import Make, inputs_of
from mmops.testing.targets import why_lacking

MLU = torch.device("mlu:1")


class Lacking(TorchDispatchMode):
    def __init__(self, *dtypes, narrows=False):
        super().__init__()
        self.dtypes, self.narrows = dtypes, narrows

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(each.device.type == "mlu" and each.dtype in self.dtypes for each in calls.tensors_in(result)):
            if self.narrows:
                return result.float()
            raise TypeError("Cannot convert a tensor\nto this dtype")
        return result


def test_the_command_skips_the_dtype_and_says_why(capsys):
    command = ["check", "reference", "bbox_overlaps", "--device=mlu", "--dtype=float16", "--dtype=float64"]
    with Lacking(torch.float64):
        assert main(command) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^bbox_overlaps +not provided +passed$", printed, re.MULTILINE), printed
    assert "mlu has no float64 (Cannot convert a tensor to this dtype): bbox_overlaps" in printed


def test_a_device_that_narrows_the_dtype_lacks_it():
    with Lacking(torch.float64, narrows=True):
        assert why_lacking(MLU, torch.float64) == "mlu has no float64 (it gives float32 instead)"
        assert why_lacking(MLU, torch.bfloat16) is None


def test_a_device_that_computes_nothing_is_not_excused():
    with Lacking(torch.float64, torch.float32), pytest.raises(TypeError, match="Cannot convert"):
        why_lacking(MLU, torch.float64)


class LackingInKernels(Lacking):
    """A mode is off inside an op of `torch.library`, so this one switches itself on again."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "mmops":
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:
            return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *args, **kwargs)


@pytest.mark.parametrize("name", mmops.list_ops())
def test_the_reference_needs_no_float64(name):
    inputs = inputs_of(name)
    with LackingInKernels(torch.float64):
        sample = next(iter(inputs.build_samples(Make(MLU, inputs.dtypes[0])).values()))
        outcome = calls.run(registry.get_op(name), "reference", sample)
    assert all(each.dtype != torch.float64 for each in calls.tensors_in((outcome.result, outcome.gradients)))
