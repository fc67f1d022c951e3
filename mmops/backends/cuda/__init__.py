"""Triton kernels. A module whose name starts with an underscore holds steps that kernels share.

With `TRITON_INTERPRET=1` they run in Triton's interpreter, and serve CPU tensors while pinned.
"""

import importlib.util
import os

import torch

from mmops import Backend

# Read as Triton reads it, but without importing Triton.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _unavailable() -> str | None:
    reasons = []
    if not INTERPRETED and not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        reasons.append("torch finds no CUDA device" if built else "this build of torch has no CUDA")
    if importlib.util.find_spec("triton") is None:
        reasons.append("triton is not installed (torch brings it on Linux only)")
    return ", and ".join(reasons) or None


backend = Backend(
    "cuda",
    device_type="cuda",
    kernels=__name__,
    unavailable=_unavailable,
    emulated_on="cpu" if INTERPRETED else None,
)
