import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.containment import locate
from mmops.backends.reference._chunks import chunks


@backend.kernel("roipoint_pool3d")
def roipoint_pool3d(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    rows = torch.cat([points.to(features.dtype), features], dim=2)
    pooled = rows.new_empty(*boxes.shape[:2], samples, rows.shape[2])
    is_empty = rows.new_empty(boxes.shape[:2], dtype=torch.int32)
    for cloud in range(len(points)):
        for part in chunks(boxes.shape[1], max(points.shape[1], samples * rows.shape[2])):
            seen = locate(points[cloud], boxes[cloud, part]).inside.cumsum(1)
            counts = seen[:, -1:]
            turns = torch.arange(samples, device=points.device) % counts.clamp(min=1)
            chosen = torch.searchsorted(seen, turns + 1).where(counts > 0, 0)
            pooled[cloud, part] = rows[cloud][chosen].where(counts[..., None] > 0, 0)
            is_empty[cloud, part] = counts[:, 0] == 0
    return pooled, is_empty
