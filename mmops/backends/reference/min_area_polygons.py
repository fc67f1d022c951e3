import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.hulls import hulls
from mmops.backends.reference._boxes.polygons import widened
from mmops.backends.reference._chunks import chunks

# Areas that differ by less than this share are equal but for rounding.
_TIE = {torch.float64: 2.0**-36, torch.float32: 2.0**-20}


@backend.kernel("min_area_polygons")
def min_area_polygons(pointsets: Tensor) -> Tensor:
    result = pointsets.new_empty(len(pointsets), 8)
    for part in chunks(len(pointsets), 512):
        result[part] = _smallest_rectangles(widened(pointsets[part]).unflatten(1, (9, 2)))
    return result.where(pointsets.isfinite().all(1, keepdim=True), torch.nan)


def _smallest_rectangles(points: Tensor) -> Tensor:
    """The smallest has a side along one of the hull's."""
    dx, dy = hulls(points).sides.unbind(2)
    # The axis u is (1 - tilt, tilt): the side, turned by right angles into the first quadrant.
    tilt = (dy.where((dx > 0) == (dy > 0), dx).abs() / (dx.abs() + dy.abs())).nan_to_num(0)
    tilt = tilt.where(tilt < 1, 0)[:, :, None]
    origin, level = points[:, :1], 1 - tilt
    x, y = (points - origin)[:, None].unbind(3)
    min_u, max_u = (x * level + y * tilt).aminmax(dim=2, keepdim=True)
    min_v, max_v = (y * level - x * tilt).aminmax(dim=2, keepdim=True)
    norm = level * level + tilt * tilt
    areas = (max_u - min_u) * (max_v - min_v) / norm
    smallest = areas <= areas.amin(1, keepdim=True) * (1 + _TIE[points.dtype])
    u, v = torch.cat([max_u, min_u, min_u, max_u], dim=2), torch.cat([min_v, min_v, max_v, max_v], dim=2)
    corners = torch.stack([(u * level - v * tilt) / norm, (u * tilt + v * level) / norm], dim=3)
    best = tilt.where(smallest, 1).argmin(1)[:, :, None, None].expand(-1, 1, 4, 2)
    return (corners.gather(1, best)[:, 0] + origin).flatten(1)
