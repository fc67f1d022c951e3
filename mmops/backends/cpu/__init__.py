"""Numba kernels. Each folder holds the steps that kernels share, by subject."""

import importlib.util

from mmops import Backend


def _unavailable() -> str | None:
    return None if importlib.util.find_spec("numba") else "numba is not installed"


backend = Backend("cpu", device_type="cpu", kernels=__name__, unavailable=_unavailable)
