"""The list of adapters. Each is a package beside this file, with an `install()` that may be called twice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Adapter(NamedTuple):
    library: str | None  # The package that it adapts.
    serves: str


# `_startup/sitecustomize.py` says, for each, which import wakes it in a new process.
ADAPTERS = {
    "mmcv": Adapter("mmcv", "mmcv.ops, mmcv._ext, mmcv.parallel"),
    "transformers": Adapter("transformers", "deformable attention in every model"),
    "extensions": Adapter(None, "MultiScaleDeformableAttention, groundingdino._C, DCNv3, DCNv4"),
    "torchvision": Adapter("torchvision", "RoI pooling, NMS, deform_conv2d and rotated IoU, on the CPU"),
}


def choose(names: Sequence[str | Sequence[str]]) -> list[str]:
    """Return the adapters that a user has named, one by one or in a list. With none, it is mmcv's."""
    flat = [name for each in names for name in (each if isinstance(each, list | tuple) else [each])]
    chosen = []
    for name in flat if names else ["mmcv"]:
        if not isinstance(name, str):
            raise TypeError(f"an adapter is named by a string, such as 'transformers', got {name!r}")
        chosen.append(name.strip().lower())
        if chosen[-1] not in ADAPTERS:
            raise ValueError(f"unknown adapter {name!r}; the adapters are {', '.join(ADAPTERS)}")
    return chosen
