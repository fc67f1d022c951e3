import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.hulls import Hulls, hulls
from mmops.backends.reference._boxes.polygons import (
    Polygons,
    cross,
    may_overlap,
    share_of_quadrilateral,
    widened,
)
from mmops.backends.reference._boxes.polygons import polygons as prepared
from mmops.backends.reference._chunks import chunks


@backend.kernel("convex_iou")
def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    result, quads = pointsets.new_zeros(len(pointsets), len(polygons)), prepared(polygons)
    for part in chunks(len(pointsets), 64 + len(polygons)):
        corners, _, areas = hulls(widened(pointsets[part]).unflatten(1, (9, 2)))
        pairs = may_overlap(torch.cat(corners.aminmax(dim=1), dim=1)[:, None], quads.bounds).nonzero()
        for some in chunks(len(pairs), 128):
            rows, columns = pairs[some].unbind(1)
            shared = _shared_area(corners[rows], areas[rows], quads.select(columns))
            iou = _ratio(shared, areas[rows] + quads.areas[columns] - shared)
            result[part.start + rows, columns] = iou.to(result.dtype)
    return result.where(pointsets.isfinite().all(1, keepdim=True) & quads.finite, torch.nan)


@backend.kernel("convex_giou")
def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    giou, grad = pointsets.new_empty(len(pointsets)), pointsets.new_empty(pointsets.shape)
    for part in chunks(len(pointsets), 256):
        points = widened(pointsets[part]).unflatten(1, (9, 2))
        giou[part], grad[part] = _with_derivative(points, prepared(polygons[part]))
    finite = pointsets.isfinite().all(1) & polygons.isfinite().all(1)
    return giou.where(finite, torch.nan), grad.where(finite[:, None], torch.nan)


def _ratio(value: Tensor | float, area: Tensor) -> Tensor:
    return (value / area).where(area > 0, 0)


def _shared_area(corners: Tensor, areas: Tensor, quads: Polygons) -> Tensor:
    share = share_of_quadrilateral(quads.shapes.unflatten(1, (4, 2)), corners)
    return (share.nan_to_num(0).clamp(max=1) * quads.areas).minimum(areas)


def _with_derivative(points: Tensor, quads: Polygons) -> tuple[Tensor, Tensor]:
    """An area changes by what the sides that bound it sweep."""
    quad = quads.shapes.unflatten(1, (4, 2)).to(points.dtype)
    own, joint = hulls(points), hulls(torch.cat([points, quad], dim=1))
    shared = _shared_area(own.corners, own.areas, quads)
    union = own.areas + quads.areas - shared
    iou, filled = _ratio(shared, union), _ratio(union, joint.areas)
    by_union = (_ratio(1, joint.areas) - _ratio(iou, union))[:, None]
    by_shared, by_joint = _ratio(1, union)[:, None] - by_union, -_ratio(filled, joint.areas)[:, None]
    at_start, at_end = _weights_inside(own.corners, quad)
    grad = _swept(own, by_union / 2 + by_shared * at_start, by_union / 2 + by_shared * at_end)
    grad += _swept(joint, by_joint / 2, by_joint / 2)
    return iou - (1 - filled).clamp(min=0).where(joint.areas > 0, 0), grad.flatten(1)


def _swept(hull: Hulls, at_start: Tensor, at_end: Tensor) -> Tensor:
    """Give the points at the two ends of each side its outward normal, so weighted."""
    dx, dy = hull.sides.unbind(2)
    normals = torch.stack([dy, -dx], dim=2)
    by_corner = normals * at_start[:, :, None] + (normals * at_end[:, :, None]).roll(1, 1)
    owns = hull.owners[:, None] == torch.arange(9, device=dx.device)[:, None]
    return by_corner[:, None].where(owns[..., None], 0).sum(2)


def _weights_inside(corners: Tensor, quad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the share of each side that lies in the quadrilateral, split between the side's two ends."""
    spokes, points = (quad - quad[:, :1])[:, :, None], corners - quad[:, :1]
    u, v = spokes[:, 1:3], spokes[:, 2:4]
    # By border, pair, half of the quadrilateral and side of the hull.
    points, winding = points[:, None], cross(u, v).sign()
    start = torch.stack([cross(points, v), cross(u, points), cross(v - u, points - u)]) * winding
    end = start.roll(-1, 3)
    meets = (start / (start - end)).nan_to_num(0).clamp(0, 1)
    enters = meets.where(end > 0, 1).where(start < 0, 0).amax(0)
    leaves = meets.where(end < 0, 1).amin(0)
    # A side that lies on a border counts half.
    weight = 1 - ((start == 0) & (end == 0)).any(0).to(start.dtype) / 2
    length, middle = (leaves - enters).clamp(min=0) * weight * winding.abs(), (enters + leaves) / 2
    return (length * (1 - middle)).sum(1), (length * middle).sum(1)
