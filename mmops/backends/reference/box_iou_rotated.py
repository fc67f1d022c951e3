import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.polygons import may_overlap, overlaps_where, polygons
from mmops.backends.reference._chunks import chunks


def box_iou(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool = True) -> Tensor:
    first, second = polygons(bboxes1, clockwise), polygons(bboxes2, clockwise)
    if aligned:
        overlaps = overlaps_where(may_overlap(first.bounds, second.bounds), first, second, mode)
        return overlaps.where(first.finite & second.finite, torch.nan).to(bboxes1.dtype)
    result = bboxes1.new_empty(len(bboxes1), len(bboxes2))
    for part in chunks(len(bboxes1), len(bboxes2)):
        rows = first.select(part)
        overlaps = overlaps_where(may_overlap(rows.bounds[:, None], second.bounds), rows, second, mode)
        result[part] = overlaps.where(rows.finite[:, None] & second.finite, torch.nan)
    return result


backend.kernel("box_iou_rotated")(box_iou)
backend.kernel("box_iou_quadri")(box_iou)
