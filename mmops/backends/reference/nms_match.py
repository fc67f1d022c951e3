import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.suppression import suppress
from mmops.backends.reference._boxes.upright import iou
from mmops.backends.reference._chunks import chunks


@backend.kernel("nms_match")
def nms_match(boxes: Tensor, iou_threshold: float) -> Tensor:
    def matches(a: Tensor, b: Tensor) -> Tensor:
        return iou(boxes[a, None], boxes[b], 0) >= iou_threshold

    everyone = torch.arange(len(boxes), device=boxes.device)
    kept = suppress(everyone, matches)
    parts = [everyone[part] for part in chunks(len(boxes), len(kept))]
    return torch.cat([torch.where(matches(kept, part), kept[:, None], part).amin(0) for part in parts])
