import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype
from mmops.backends.reference._groups import first_largest, group_sums


@backend.kernel("dynamic_scatter")
def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, ...]:
    points = (coors >= 0).all(1).nonzero()[:, 0]
    voxels, counts = torch.zeros_like(points), points[:0]
    for column in coors[points].unbind(1):  # Much quicker than `unique` of rows.
        ranks = column.unique(return_inverse=True)[1]
        _, voxels, counts = (voxels * len(points) + ranks).unique(return_inverse=True, return_counts=True)
    firsts = torch.zeros_like(counts).scatter_reduce(0, voxels, points, "amin", include_self=False)
    voxel_of_point = points.new_full((len(feats),), -1).scatter(0, points, voxels)

    if reduce_type == "max":
        winners = first_largest(feats, points, voxels, len(counts))
        reduced = feats.gather(0, winners)
    else:
        winners, sums = counts.new_empty(len(counts), 0), group_sums(feats, points, voxels, len(counts))
        reduced = (sums / counts[:, None] if reduce_type == "mean" else sums).to(feats.dtype)
    return reduced, coors[firsts], voxel_of_point.int(), counts.int(), winners.int()


@dynamic_scatter.backward(deterministic=True, stand_ins=True, differentiable=True)
def dynamic_scatter_backward(
    grad_output: Tensor, feats: Tensor, coors: Tensor, reduce_type: str, saved: tuple[Tensor, ...]
) -> Tensor:
    """Autograd would look for the maxima in `feats` again, whose values are not kept."""
    voxel_of_point, counts, winners = saved
    if reduce_type == "max":
        return grad_output.new_zeros(feats.shape).scatter(0, winners.long(), grad_output)
    shares = grad_output.to(summed_dtype(feats)) / counts[:, None] if reduce_type == "mean" else grad_output
    # A dropped point's -1 reads the row of zeros.
    return F.pad(shares, (0, 0, 0, 1))[voxel_of_point.long()].to(grad_output.dtype)
