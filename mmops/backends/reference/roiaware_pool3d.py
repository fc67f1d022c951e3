import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.containment import locate
from mmops.backends.reference._chunks import chunks, summed_dtype
from mmops.backends.reference._groups import first_largest, group_sums, ranks_in_groups


@backend.kernel("roiaware_pool3d")
def roiaware_pool3d(
    rois: Tensor, points: Tensor, features: Tensor, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> Tensor:
    wide, cells, values = features.to(summed_dtype(features)), [], []
    for part in chunks(len(rois), len(points)):
        members, keys = _members_and_cells(points, rois[part], out_size)
        occupied, groups, counts = keys.unique(return_inverse=True, return_counts=True)
        kept = ranks_in_groups(groups, counts) < max_pts_per_voxel - 1
        pooled = (wide, members[kept], groups[kept], len(occupied))
        if mode == "max":
            values.append(wide.gather(0, first_largest(*pooled)))
        else:
            values.append(group_sums(*pooled) / counts.clamp(max=max_pts_per_voxel - 1)[:, None])
        cells.append(occupied + part.start * math.prod(out_size))
    result = features.new_zeros(len(rois) * math.prod(out_size), features.shape[1])
    result = result.index_copy(0, torch.cat(cells), torch.cat(values).to(features.dtype))
    return result.view(len(rois), *out_size, -1)


def _members_and_cells(points: Tensor, boxes: Tensor, out_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the point of each pair of a box and a point in it, and its cell, numbered through the boxes."""
    located = locate(points, boxes)
    box, point = located.inside.nonzero().unbind(1)
    sides = boxes[box, 3:6].to(located.up.dtype)
    along, across, up = (each[box, point] for each in (located.along, located.across, located.up))
    offsets = torch.stack([along + sides[:, 0] / 2, across + sides[:, 1] / 2, up], dim=1)
    counts = box.new_tensor(out_size)
    steps = (offsets / (sides / counts)).nan_to_num(0).clamp(0, 2**31).long()  # NaN in a box of no height.
    x, y, z = steps.minimum(counts - 1).unbind(1)
    return point, ((box * out_size[0] + x) * out_size[1] + y) * out_size[2] + z
