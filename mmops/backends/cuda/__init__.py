"""Triton kernels. A module whose name starts with an underscore holds steps that kernels share.

With `TRITON_INTERPRET=1` they run in Triton's interpreter, and serve CPU tensors while pinned.
"""

import importlib.util
import os
import shutil
import sysconfig

import torch

from mmops import Backend

# Read as Triton reads it, but without importing Triton.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _why_no_device() -> str | None:
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        return "torch finds no CUDA device" if built else "this build of torch has no CUDA"
    major, minor = min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    return f"Triton needs compute capability 7.0, and a device has {major}.{minor}" if major < 7 else None


def _why_no_launcher() -> str | None:
    """Triton builds a small C module when it first launches a kernel, and raises if it can't."""
    if os.name != "posix":  # Triton for Windows is another project, with tools of its own.
        return None
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs gcc or clang on the PATH, or CC set, to launch kernels"
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return "Triton needs Python's C headers (python3-dev) to launch kernels"
    return None


def _unavailable() -> str | None:
    no_device = None if INTERPRETED else _why_no_device()
    if importlib.util.find_spec("triton") is None:
        return ", and ".join(filter(None, [no_device, "triton is not installed (torch brings it on Linux)"]))
    return None if INTERPRETED else no_device or _why_no_launcher()


backend = Backend(
    "cuda",
    device_type="cuda",
    kernels=__name__,
    unavailable=_unavailable,
    emulated_on="cpu" if INTERPRETED else None,
)
