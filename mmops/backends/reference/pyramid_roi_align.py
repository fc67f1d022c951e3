from typing import Any

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import pool_rois


@backend.kernel("pyramid_roi_align")
def pyramid_roi_align(*args: Any) -> Tensor:
    *levels, rois, offset, output_size, scales, sampling_ratio, aligned, gamma, min_sizes = args
    areas = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    level_of_roi = sum([areas >= size * size for size in min_sizes], torch.zeros_like(areas))
    order, parts = [], []
    for number, scale in enumerate(scales):
        chosen = (level_of_roi == number).nonzero().squeeze(1)
        if len(chosen):
            moves = None if offset is None else offset[chosen]
            options = output_size, scale, sampling_ratio, "avg", aligned, gamma
            order.append(chosen)
            parts.append(pool_rois(levels[number], rois[chosen], moves, *options))
    return torch.cat(parts).index_select(0, torch.cat(order).argsort())
