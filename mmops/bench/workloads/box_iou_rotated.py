import functools

import numpy as np
import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.ops.box_iou_rotated import box_iou_rotated
from mmops.testing import assert_close
from mmops.testing.samples._polygons import corners_of


def rotated_boxes(count: int, field: float = 1000) -> Tensor:
    """Boxes with sides of 20 to 220 pixels, at any angle, centred in a square field."""
    sides, angles = (
        torch.empty(count, 2).uniform_(20, 220),
        torch.empty(count, 1).uniform_(-torch.pi, torch.pi),
    )
    return torch.cat([torch.rand(count, 2) * field, sides, angles], dim=1)


def as_shapely(boxes: Tensor) -> np.ndarray:
    import shapely

    return shapely.polygons(corners_of(boxes.double()).view(-1, 4, 2).numpy())


@workload("box_iou_rotated/1000", cpu=64, max_growth=12)
def thousand_by_thousand(setup: Setup) -> Contest:
    first, second = rotated_boxes(1000 * setup.scale), rotated_boxes(1000)

    def indexed_shapely() -> Call:
        """Only the pairs that Shapely's index finds are intersected, which is its quickest way."""
        import shapely

        def call() -> Tensor:
            one, other = as_shapely(first), as_shapely(second)
            rows, columns = shapely.STRtree(other).query(one, "intersects")
            shared = shapely.area(shapely.intersection(one[rows], other[columns]))
            ious = np.zeros((len(one), len(other)), np.float32)
            ious[rows, columns] = shared / (shapely.area(one)[rows] + shapely.area(other)[columns] - shared)
            return torch.from_numpy(ious)

        return call

    def torchvision() -> Call:
        from torchvision.ops import box_iou

        if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
            raise ImportError("this torchvision has no rotated boxes")
        to_degrees = torch.tensor([1, 1, 1, 1, -180 / torch.pi])  # It turns the other way.
        return functools.partial(box_iou, first * to_degrees, second * to_degrees, fmt="cxcywhr")

    return Contest(
        functools.partial(box_iou_rotated, first, second),
        {"shapely": Peer(indexed_shapely), "torchvision": Peer(torchvision)},
        inputs=[first, second],
        limit=("fill", torch.empty(len(first), len(second)).zero_),
        compare=functools.partial(assert_close, rtol=0, atol=1e-6),
    )
