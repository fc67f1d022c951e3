"""How `batched_nms` runs a suppression that the user wrote. It is called as mmcv calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def suppress_with(
    function: Callable[..., tuple[Tensor, Tensor]],
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Return the boxes that `function` keeps, with the scores that it gives them, and their indices."""
    split_threshold = options.pop("split_thr", 10_000)
    if labels is None or len(boxes) == 0:
        dets, kept = function(boxes, scores, **options)
        new_scores = dets[:, -1]
    elif len(boxes) < split_threshold:
        dets, kept = function(_classes_apart(boxes, labels), scores, **options)
        new_scores = dets[:, -1]
    else:
        max_num = options.pop("max_num", -1)
        classes = [(labels == label).nonzero().squeeze(1) for label in labels.unique()]
        results = [function(boxes[rows], scores[rows], **options) for rows in classes]
        kept = torch.cat([rows[own] for rows, (_, own) in zip(classes, results, strict=True)])
        new_scores = torch.cat([dets[:, -1] for dets, _ in results])
        order = new_scores.argsort(descending=True, stable=True)[: max_num if max_num > 0 else None]
        kept, new_scores = kept[order], new_scores[order]
    return torch.cat([boxes[kept], new_scores[:, None]], dim=1), kept


def _classes_apart(boxes: Tensor, labels: Tensor) -> Tensor:
    """Move each class along the diagonal, clear of the others. Of a rotated box only the centre moves."""
    is_rotated = boxes.shape[1] == 5
    places, rest = boxes.tensor_split([2 if is_rotated else boxes.shape[1]], dim=1)
    extent = places.max() - places.min().clamp(max=0) + 1
    if is_rotated:
        extent = extent + rest[:, :2].norm(dim=1).max()
    ranks = labels.unique(return_inverse=True)[1]
    return torch.cat([places + ranks[:, None] * extent, rest], dim=1)
