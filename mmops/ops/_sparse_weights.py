"""Loading a sparse convolution's weight from mmcv's layout or from spconv 2's."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmops.ops._checks import as_choice

_chosen: contextvars.ContextVar[str | None] = contextvars.ContextVar("sparse_weight_layout", default=None)


@contextlib.contextmanager
def sparse_weight_layout(layout: str) -> Iterator[None]:
    """Say how to read, within the block, the weights of sparse convolutions whose shape fits both layouts.

    Args:
        layout: "mmcv" for `(*kernel, in, out)`, or "spconv2" for `(out, *kernel, in)`.
    """
    token = _chosen.set(as_choice("layout", layout, ("mmcv", "spconv2")))
    try:
        yield
    finally:
        _chosen.reset(token)


def record_layout(module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """A hook of `state_dict`. The version stays 1, which MMDetection3D reads as mmcv's layout."""
    metadata["weight_layout"] = "mmcv"


def in_own_layout(
    weight: Tensor, shape: torch.Size, is_pointwise: bool, key: str, metadata: Mapping[str, Any]
) -> Tensor:
    """Return a checkpoint's weight for a parameter of `shape`; as it is, if it fits neither layout."""
    if weight.shape != (shape[-1], *shape[:-1]):
        return weight
    if weight.shape == shape and weight.numel() > 1:
        # MMDetection3D marks spconv 2's layers as version 2.
        layout = _chosen.get() or (
            "spconv2" if metadata.get("version") == 2 else metadata.get("weight_layout")
        )
        if layout is None:
            warnings.warn(
                f"{key} has shape {tuple(shape)}, which fits both mmcv's layout and spconv 2's, and the "
                "checkpoint does not tell which it is. It is read as mmcv's. To choose, load it under "
                '`with mmops.ops.sparse_weight_layout("mmcv")` or `("spconv2")`.',
                stacklevel=2,
            )
        if layout != "spconv2":
            return weight
    if is_pointwise:  # spconv 2 reads this weight's memory as `(in, out)`, whatever its shape says.
        return weight.reshape(shape)
    return weight.movedim(0, -1).contiguous()
