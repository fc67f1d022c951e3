import math

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.upright import area, intersection
from mmops.backends.reference._chunks import chunks


@backend.kernel("bbox_overlaps")
def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(bboxes1.dtype, bboxes2.dtype)
    first, second = bboxes1.to(dtype), bboxes2.to(dtype)
    if aligned:
        return _overlaps(first, second, mode, offset).to(bboxes1.dtype)
    output = bboxes1.new_empty(len(first), len(second))
    for rows in chunks(len(first), len(second)):
        output[rows] = _overlaps(first[rows, None], second, mode, offset)
    return output


def _overlaps(a: Tensor, b: Tensor, mode: str, offset: int) -> Tensor:
    shared, both = intersection(a, b, offset), area(a, offset) + area(b, offset)
    whole = area(a, offset) if mode == "iof" else both - shared
    return torch.where(shared > 0, shared / whole, 0).masked_fill(both.isnan(), math.nan)
