"""A simulated MLU: a real torch device type whose memory and arithmetic are the host's.

It is built on torch's private API, which `tests/mlu/` exercises.
"""

from __future__ import annotations

import torch

from mmops import _versions
from mmops._core import registry

_MOST_DEVICES = 64


def simulate_mlu(devices: int = 2) -> None:
    """Give this process the torch device type `mlu`, with so many devices, and turn on the `mlu` backend.

    Tensors, Modules, autograd, autocast and optimizers work on it, and mixing devices raises. It can't be
    undone, it breaks `pin_memory`, and it excludes `torch_mlu`: use a process of its own. Only the
    calling thread can run backward passes, and `.to("mlu")` with no index always means `mlu:0`.
    """
    _versions.require_torch(2, 10, "the simulated MLU")
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from mmops.testing._simulator import kernels, memory
    from mmops.testing._simulator.device_module import DeviceModule

    if type(devices) is not int or not 1 <= devices <= _MOST_DEVICES:
        raise ValueError(f"devices must be an integer from 1 to {_MOST_DEVICES}, got {devices!r}")
    present = getattr(torch, "mlu", None)
    if isinstance(present, DeviceModule):
        if present.device_count() != devices:
            raise RuntimeError(f"{present.device_count()} MLUs are simulated already, so {devices} can't be")
        return
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"torch has room for one outside device type, and {taken!r} has taken it")

    _setup_privateuseone_for_python_backend("mlu", DeviceModule(devices))
    # Autograd would start one thread a device, and believes that a device written in Python is alone.
    torch.autograd.set_multithreading_enabled(False)
    kernels.register()
    memory.patch_allocations()
    registry.get_backend("mlu")._forget_availability()
