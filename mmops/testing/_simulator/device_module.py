"""`torch.mlu` for the simulator: the part of `torch_mlu.mlu` that torch and mmops call."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Iterator

import torch

DeviceLike = torch.device | str | int | None


class DeviceModule(types.ModuleType):
    def __init__(self, count: int) -> None:
        super().__init__("torch.mlu")
        self._count = count
        self._thread = threading.local()

    def resolve(self, device: DeviceLike) -> torch.device:
        """Return an MLU with its index, which must exist."""
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        index = self.current_device() if index is None else index
        if not 0 <= index < self._count:
            raise RuntimeError(f"invalid device mlu:{index}: {self._count} MLUs are simulated")
        return torch.device("mlu", index)

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return self._count

    def current_device(self) -> int:
        return getattr(self._thread, "index", 0)

    def set_device(self, device: DeviceLike) -> None:
        self._thread.index = self.resolve(device).index

    @contextlib.contextmanager
    def device(self, device: DeviceLike) -> Iterator[None]:
        outer = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(outer)

    def synchronize(self, device: DeviceLike = None) -> None:
        """Every operation has finished by the time it returns."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed: int) -> None:
        """Random numbers come from the host's generator, which `torch.manual_seed` seeds itself."""

    def get_rng_state(self, device: DeviceLike = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: DeviceLike = None) -> None:
        torch.set_rng_state(state)

    def _is_in_bad_fork(self) -> bool:
        return False
