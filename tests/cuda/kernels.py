"""Finding the ops that have Triton kernels, whether or not this machine can run them."""

import functools
import importlib
import importlib.util

import pytest

import mmops
from mmops._core import registry
from mmops.backends import cuda

pytest.importorskip("triton", "3.4", reason="Triton 3.4 or later is not installed")


def kernel_of(op):
    return cuda.backend._kernels.get(op.name)


@functools.cache
def triton_ops():
    """Return the tensor ops with a kernel of their own in the cuda backend, by name."""
    ops = [registry.get_op(name) for name in mmops.list_ops()]
    for module in {f"{cuda.__name__}.{op.family}" for op in ops}:
        if importlib.util.find_spec(module):
            importlib.import_module(module)
    return {op.name: op for op in ops if isinstance(op, mmops.TensorOp) and kernel_of(op)}
