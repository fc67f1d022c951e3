"""Numba kernels. Each folder holds the steps that kernels share, by subject."""

import importlib.util

from mmops import Backend


def _unavailable() -> str | None:
    if not importlib.util.find_spec("numba"):
        return "numba is not installed"
    from mmops.backends.cpu._runtime.numba_private import WHY_UNAVAILABLE

    return WHY_UNAVAILABLE


backend = Backend("cpu", device_type="cpu", kernels=__name__, unavailable=_unavailable)
