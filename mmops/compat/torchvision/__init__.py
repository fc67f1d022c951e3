"""Runs torchvision's detection ops on mmops's CPU kernels, with torchvision's rules."""

from __future__ import annotations

from types import ModuleType

from mmops.compat._hooks import after_import, require


def install() -> None:
    require("torchvision")
    after_import("torchvision.ops", _patch)


def _patch(ops: ModuleType) -> None:
    from mmops.compat.torchvision import takeover

    takeover.for_good(ops)
