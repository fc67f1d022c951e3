"""Running a test on the cuda backend: on a GPU if there is one, and else in the emulator."""

import contextlib
import functools
import inspect

import pytest
import torch

import mmops

with_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels, not the emulator")


@contextlib.contextmanager
def cuda_device():
    """Yield the device whose tensors the cuda backend serves while it is pinned."""
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.device_count() - 1)
        return
    pytest.importorskip("triton", "3.4", reason="Triton 3.4 or later is not installed")
    from tests.cuda.emulator import emulated

    with emulated():
        yield torch.device("cpu")


@contextlib.contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def on_cuda(test):
    """Run `test(device, ...)` pinned to the cuda backend."""

    @functools.wraps(test)
    def run(**arguments):
        with cuda_device() as device, mmops.use_backend("cuda"):
            test(device, **arguments)

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return run
