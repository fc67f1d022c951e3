"""Cambricon's own kernels, which `torch_mlu` registers for some of torchvision's ops."""

import functools
import importlib

import torch


@functools.cache
def has_kernel(name: str) -> bool:
    """Tell whether `torch.ops.torchvision.<name>` runs on an MLU."""
    try:
        importlib.import_module("torchvision")  # This defines the op.
        op = getattr(torch.ops.torchvision, name).default
    except (ImportError, RuntimeError, AttributeError):  # It is absent, or built for another torch.
        return False
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.PrivateUse1))
