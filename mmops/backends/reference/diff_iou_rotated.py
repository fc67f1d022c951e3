import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.polygons import (
    in_unit_square,
    may_overlap,
    overlaps_where,
    polygons,
    widened,
)


@backend.kernel("diff_iou_rotated_2d")
def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    rows = [widened(box.flatten(0, 1)) for box in (box1, box2)]
    first, second = (polygons(each.detach()) for each in rows)
    iou = overlaps_where(may_overlap(first.bounds, second.bounds), first, second, "iou")
    if box1.requires_grad or box2.requires_grad:
        length, _ = _parts_inside(torch.stack(in_unit_square(first.shapes, second.shapes)))
        meet = (first.areas > 0) & (second.areas > 0) & ((iou > 0) | (length > 0).any(0))
        # The other pairs have no gradient, and their values must not reach the sums.
        boxes = [each.where(meet[:, None], 1) for each in rows]
        iou = iou + _change_of_iou(iou.where(meet, 0), *boxes).where(meet, 0)
    # 0, or NaN in the value and in every gradient of a pair.
    poison = torch.zeros_like(iou).where(first.finite & second.finite, torch.nan)
    iou = iou + ((rows[0] * poison[:, None]).sum(1) + (rows[1] * poison[:, None]).sum(1))
    return iou.view(box1.shape[:2]).to(box1.dtype)


def _change_of_iou(iou: Tensor, box1: Tensor, box2: Tensor) -> Tensor:
    """Return zeros that have the IoU's first and second derivatives.

    The shared area changes by what the second box's sides sweep within the first, taken halfway through
    their motion. The gradient so needs no derivative of where sides cross, which is unbounded when they
    are nearly parallel.
    """
    first, second = polygons(box1), polygons(box2)
    corners = torch.stack(in_unit_square(first.shapes, second.shapes))
    motion = corners - corners.detach()
    halfway = corners.detach() + motion / 2
    side, (length, middle) = halfway.roll(-1, 1) - halfway, _parts_inside(halfway)
    motion = motion.lerp(motion.roll(-1, 1), middle.nan_to_num(0))
    swept = (length.nan_to_num(0) * (motion[0] * side[1] - motion[1] * side[0])).sum(0)
    ratio = second.areas / first.areas
    growth, union = ratio - ratio.detach(), (1 + ratio.detach()) / (1 + iou)
    return ((1 + iou) * swept - iou * growth) / (union + growth - swept)


def _parts_inside(start: Tensor) -> tuple[Tensor, Tensor]:
    """Return the length and the middle, as shares of each side, of its part within the unit square."""
    side, noise = start.roll(-1, 1) - start, 64 * torch.finfo(start.dtype).eps
    parallel, depth = side.abs() <= noise, start.minimum(1 - start)
    ends = torch.stack([-start, 1 - start]) / side.where(~parallel, 1)
    enters, leaves = ends.amin(0), ends.amax(0)
    enters, leaves = (
        enters.where(~parallel, 0).amax(0).clamp(0, 1),
        leaves.where(~parallel, 1).amin(0).clamp(0, 1),
    )
    # A side that lies on the border counts half.
    weight = ((depth > noise).to(start.dtype) + (depth >= -noise)) / 2
    return (leaves - enters).clamp(min=0) * weight.where(parallel, 1).prod(0), (enters + leaves) / 2
