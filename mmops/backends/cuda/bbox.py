"""Overlaps of axis-aligned boxes."""

import torch
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.pairs import measure_pairs
from mmops.backends.cuda._boxes.upright import measure
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("bbox_overlaps", dtypes=FLOATS)
def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    rows, work = bboxes1.shape[0], torch.promote_types(bboxes1.dtype, bboxes2.dtype)
    result = bboxes1.new_empty((rows,) if aligned else (rows, bboxes2.shape[0]))
    return measure_pairs(result, bboxes1, bboxes2, measure, offset, work, mode == "iof", "bbox_overlaps")
