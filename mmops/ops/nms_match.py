"""Grouping boxes by the box that would suppress them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops import _boxes
from mmops.ops._checks import check_tensor

__all__ = ["nms_match"]

# Takes boxes by falling score, and returns for each the position of its group's first.
_op = TensorOp(
    "nms_match",
    tensors=[coordinate("boxes", "??")],
    options="float iou_threshold",
    output=Output("?", like=torch.int64),
    shape=lambda boxes, _: (boxes.shape[0],),
    check=lambda boxes, _: check_tensor("boxes", boxes, ("N", 4)),
    check_options=_boxes.as_iou_threshold,
    waits_for_host=True,
)


@_op.function
def nms_match(dets: Any, iou_threshold: float) -> list[Any]:
    """Run NMS, and group each kept box with the boxes that it suppresses.

    Of equal scores the lower index goes first. A box with a NaN or infinite corner overlaps nothing.

    Args:
        dets: `(N, 5)`: x1, y1, x2, y2, score. A tensor or a NumPy array.
        iou_threshold: Suppress where the IoU is at least this.

    Returns:
        The int64 indices of each group, as tensors or arrays like `dets`. The groups, and the boxes within
        each, run by falling score.
    """
    table = _boxes.from_numpy(dets)
    if isinstance(table, Tensor) and table.shape == (0,):
        table = table.view(0, 5)
    check_tensor("dets", table, ("N", 5))
    order = table[:, 4].argsort(descending=True, stable=True)
    leaders = _op(table[:, :4].index_select(0, order), _boxes.as_iou_threshold(iou_threshold))
    leaders, by_group = leaders.sort(stable=True)
    groups = order[by_group].split_with_sizes(leaders.unique_consecutive(return_counts=True)[1].tolist())
    return [group.numpy() for group in groups] if isinstance(dets, np.ndarray) else list(groups)
