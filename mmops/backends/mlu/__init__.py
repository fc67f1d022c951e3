"""Kernels for Cambricon MLUs, made of operations that `torch_mlu` runs on the device.

They have run only on `mmops.testing.simulate_mlu`, never on Cambricon hardware.
"""

import importlib
import importlib.util

import torch

from mmops import Backend


def _unavailable() -> str | None:
    if not hasattr(torch, "mlu"):
        if importlib.util.find_spec("torch_mlu") is None:
            return "torch_mlu is not installed"
        importlib.import_module("torch_mlu")  # This gives torch the device type and `torch.mlu`.
    return None if torch.mlu.is_available() else "torch_mlu finds no device"  # type: ignore[attr-defined]


backend = Backend("mlu", device_type="mlu", kernels=__name__, unavailable=_unavailable)
