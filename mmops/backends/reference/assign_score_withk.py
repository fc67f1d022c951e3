import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype


@backend.kernel("assign_score_withk")
def assign_score_withk(scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor) -> Tensor:
    clouds, count, bank, channels = points.shape
    in_range = (indices >= 0) & (indices < count)
    rows = indices.where(in_range, 0) + count * torch.arange(clouds, device=indices.device)[:, None, None]
    valid, wide = (in_range & in_range[..., :1])[..., None], summed_dtype(points)
    tables, weights = [each.flatten(0, 1).to(wide) for each in (points, centres)], scores.to(wide)
    parts = [
        recomputed(_mixed, weights[:, chunk], *tables, rows[:, chunk], valid[:, chunk])
        for chunk in chunks(indices.shape[1], clouds * indices.shape[2] * bank * channels)
    ]
    return torch.cat(parts, 1).permute(0, 3, 1, 2).to(points.dtype)


def _mixed(scores: Tensor, points: Tensor, centres: Tensor, rows: Tensor, valid: Tensor) -> Tensor:
    neighbours = points.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    own = centres.index_select(0, rows[..., 0].flatten()).unflatten(0, (*rows.shape[:2], 1))
    differences = (neighbours - own).where(valid[..., None], 0)
    return (scores.where(valid, 0)[..., None] * differences).sum(3)
