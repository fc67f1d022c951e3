"""Running the `cuda` backend's host code with no GPU, under a stand-in for Triton's driver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mmops.backends.cuda import backend

_standing_in: list[object] = []


class IdleDriver:
    """Has Triton compile for a GPU of one architecture. Its launches do nothing."""

    def __init__(self, architecture: int = 80) -> None:
        self._target = GPUTarget("cuda", architecture, 32)
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return -self._target.arch  # Triton keeps kernels by device, and these are for no real one.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 99 * 1024}

    def load_binary(self, *binary: Any) -> tuple[None, int, int, int, int]:
        """Return the module, the function, its registers and spills, and its most threads."""
        return None, 0, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        """Triton asks the active driver when it frees a kernel, whichever driver loaded that."""

    def launcher_cls(self, *compiled: Any) -> Callable[..., None]:
        return lambda *args: None


@contextlib.contextmanager
def standing_in(stand_in: object, device_type: str = "cpu") -> Iterator[None]:
    """Give Triton another driver, and let the `cuda` backend serve such tensors while it is pinned."""
    before = backend.emulated_on, backend._unavailable
    backend.emulated_on, backend._unavailable = device_type, None
    backend._forget_availability()
    _standing_in.append(stand_in)
    driver.set_active(stand_in)
    try:
        yield
    finally:
        backend.emulated_on, backend._unavailable = before
        backend._forget_availability()
        _standing_in.pop()
        if _standing_in:
            driver.set_active(_standing_in[-1])
        elif torch.cuda.is_available():  # Without a GPU, Triton has no driver of its own to go back to.
            driver.reset_active()
