import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.containment import locate
from mmops.backends.reference._chunks import chunks


@backend.kernel("points_in_boxes_all")
def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    result = points.new_empty(*points.shape[:2], boxes.shape[1], dtype=torch.int32)
    for cloud in range(len(points)):
        for part in chunks(points.shape[1], boxes.shape[1]):
            result[cloud, part] = locate(points[cloud, part], boxes[cloud]).inside.T
    return result


@backend.kernel("points_in_boxes_part")
def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    result = points.new_empty(points.shape[:2], dtype=torch.int32)
    for part in chunks(points.shape[1], boxes.shape[0] * boxes.shape[1]):
        inside, first = points_in_boxes_all(points[:, part], boxes).max(2)
        result[:, part] = first.where(inside > 0, -1)
    return result
