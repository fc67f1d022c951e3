"""Serving an op by the `cpu` backend's kernel, for work so serial that a GPU would only wait on itself."""

from typing import cast

import torch

import mmops
from mmops.backends.cuda import backend


def serve_through_host(op: str) -> None:
    """Register a kernel whose arguments are copied to the host, and whose results are copied back."""
    host = next(each for each in mmops.list_backends() if each.name == "cpu")

    def unsupported(*_: object) -> str | None:
        found = host.find_kernel(op)
        return None if found else f"needs the cpu backend, which is unavailable: {host.why_unavailable()}"

    @backend.kernel(op, dtypes=(torch.float32, torch.float64), unsupported=unsupported, device="cpu")
    def kernel(*args: object) -> object:
        return cast(mmops.Kernel, host.find_kernel(op))(*args)
