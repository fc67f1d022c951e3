"""Triton kernels. The packages whose names start with an underscore hold steps that kernels share.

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


def _why_too_old(device: torch.device) -> str | None:
    if device.type != "cuda" or INTERPRETED:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"Triton needs compute capability 7.0, and {device} has {major}.{minor}" if major < 7 else None


def _why_no_device() -> str | None:
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        return "torch finds no CUDA device" if built else "this build of torch has no CUDA"
    reasons = [_why_too_old(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    return reasons[0] if all(reasons) else None


def why_no_triton() -> str | None:
    """Return why the kernels can't be compiled here, for any device, or None."""
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed (torch brings it on Linux)"
    version = importlib.import_module("triton").__version__  # Several distributions provide the module.
    if tuple(map(int, version.split(".")[:2])) < (3, 4):
        return f"the kernels need Triton 3.4, which comes with torch 2.8, and this is {version}"
    return None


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
    if INTERPRETED:
        return why_no_triton()
    return ", and ".join(filter(None, [_why_no_device(), why_no_triton()])) or _why_no_launcher()


backend = Backend(
    "cuda",
    device_type="cuda",
    kernels=__name__,
    unavailable=_unavailable,
    emulated_on="cpu" if INTERPRETED else None,
    unavailable_on=_why_too_old,
)
