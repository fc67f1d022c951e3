import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.polygons import cross, widened
from mmops.backends.reference._chunks import chunks


@backend.kernel("points_in_polygons")
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    result = points.new_empty(len(points), len(polygons), dtype=torch.float32)
    corners, finite = widened(polygons).unflatten(1, (4, 2)), polygons.isfinite().all(1)
    for part in chunks(len(points), 16 * len(polygons)):
        start = corners - widened(points[part])[:, None, None]
        end = start.roll(-1, 2)
        turn, ends_above = cross(start, end), end[..., 1] > 0
        # Of the ray from the point toward +x.
        crossings = (((start[..., 1] > 0) != ends_above) & ((turn > 0) == ends_above)).sum(2)
        on_a_side = ((turn == 0) & ((start * end).sum(3) <= 0)).any(2)
        result[part] = (crossings % 2 == 1) & ~on_a_side & finite & points[part].isfinite().all(1)[:, None]
    return result
