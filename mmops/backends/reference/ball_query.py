import torch
from torch import Tensor
from torch.nn import functional

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks
from mmops.backends.reference._distances import cloud_of_each_row, squared_distances


@backend.kernel("ball_query")
def ball_query(
    xyz: Tensor,
    centres: Tensor,
    counts: Tensor | None,
    centre_counts: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> Tensor:
    points, rows = xyz.shape[-2], centres.shape[-2]
    dtype = torch.promote_types(xyz.dtype, centres.dtype)
    inner, outer = torch.tensor([min_radius, max_radius], dtype=dtype, device="cpu").square().tolist()
    numbers = torch.arange(points, device=xyz.device, dtype=torch.int32)
    stacked = counts is not None and centre_counts is not None
    if counts is not None and centre_counts is not None:
        starts, ends = (each[:, None] for each in cloud_of_each_row(counts, centre_counts, rows, points))
    parts = []
    for chunk in chunks(rows, xyz.numel() // 3):
        squares = squared_distances(centres[..., chunk, :], xyz)
        hits = (squares >= inner) & (squares < outer) | (squares == 0)
        if stacked:
            hits &= (numbers >= starts[chunk]) & (numbers < ends[chunk])
        parts.append(numbers.where(hits, points).topk(min(sample_num, points), largest=False).values)
    found = functional.pad(torch.cat(parts, -2), (0, max(sample_num - points, 0)), value=points)
    found = found.where(found < points, found[..., :1])
    if not stacked:
        return found.where(found < points, 0)
    no_hit = -(torch.arange(sample_num, device=xyz.device) == 0).long()
    return (found - starts).where(found < points, no_hit).int()
