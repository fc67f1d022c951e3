"""Growing labels breadth first, which the post-processing of two text detectors shares."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, index
from mmops._core.torch_op import TensorOp
from mmops.ops._boxes import from_numpy
from mmops.ops._checks import FLOAT_DTYPES, INTEGER_DTYPES, as_float, check_tensor


def _check(labels: Tensor, seeds: Tensor, embedding: Any, centres: Any, *_: Any) -> None:
    check_tensor("labels", labels, ("H", "W"), dtypes=INTEGER_DTYPES)
    check_tensor("seeds", seeds, labels.shape, dtypes=INTEGER_DTYPES, beside=labels)
    if embedding is not None or centres is not None:
        check_tensor("embedding", embedding, (*labels.shape, "E"), beside=labels)
        check_tensor("centres", centres, ("labels", embedding.shape[2]), beside=labels)


_op = TensorOp(
    "flood_labels",
    tensors=[
        index("labels", "HW", dtype=torch.int32),
        index("seeds", "HW", dtype=torch.int32),
        coordinate("embedding", "HWC", optional=True),
        coordinate("centres", "??", optional=True),
    ],
    options="float radius",
    output=Output("HW", like=torch.int32),
    shape=lambda labels, *_: labels.shape,
    check=_check,
    waits_for_host=True,
)


@_op.function
def flood_labels(
    labels: Tensor,
    seeds: Tensor,
    embedding: Tensor | None = None,
    centres: Tensor | None = None,
    radius: float = 0.0,
) -> Tensor:
    """Spread labels to their 4-neighbours, breadth first, from seeds that are queued by rows.

    Args:
        labels: `(H, W)`. 0 is free, and a negative pixel is closed.
        seeds: `(H, W)`: not 0 where a label may start to spread.
        embedding: `(H, W, E)`. With it, a pixel takes a label only if it lies within `radius` of its centre.
        centres: `(labels, E)`. A label that has no row does not spread.
        radius: Euclidean, and exclusive.
    """
    return _op(labels, seeds, embedding, centres, as_float("radius", radius, 0.0))


def as_labels(name: str, labels: Any, highest: int, bound: str) -> Tensor:
    labels = from_numpy(labels)
    check_tensor(name, labels, ("H", "W"), dtypes=INTEGER_DTYPES)
    least, most = map(int, labels.aminmax()) if labels.numel() else (0, 0)
    if least < 0 or most > highest:
        raise ValueError(
            f"{name} must hold labels from 0 to {highest}, by {bound}, got {least if least < 0 else most}"
        )
    return labels.int()


def as_mask(name: str, mask: Any, shape: tuple[int | str, ...], beside: Tensor) -> Tensor:
    mask = from_numpy(mask)
    check_tensor(name, mask, shape, dtypes=(torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES), beside=beside)
    return mask.bool()


def flood_within(labels: Tensor, mask: Tensor, seeds: Tensor, *limits: Any) -> Tensor:
    closed = ~mask & ~labels.bool()
    return flood_labels(labels - closed.int(), seeds, *limits).clamp_(min=0)
