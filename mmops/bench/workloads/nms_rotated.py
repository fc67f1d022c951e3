import numpy as np
import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.bench.workloads.box_iou_rotated import as_shapely, rotated_boxes
from mmops.ops.nms_rotated import nms_rotated

_THRESHOLD = 0.5


@workload("nms_rotated/10000", cpu=30, max_growth=20)
def ten_thousand(setup: Setup) -> Contest:
    """The field is 3,000 pixels a side, so the boxes are about as dense as 1,000 are in `box_iou_rotated`."""
    count = 10_000 * setup.scale
    boxes, scores = rotated_boxes(count, 3000 * setup.scale**0.5), (torch.randperm(count) + 1) / count

    def indexed_shapely() -> Call:
        import shapely

        def call() -> Tensor:
            polygons, waiting, kept = as_shapely(boxes), np.ones(count, bool), []
            index, areas = shapely.STRtree(polygons), shapely.area(polygons)
            for box in scores.argsort(descending=True).tolist():
                if waiting[box]:
                    kept.append(box)
                    waiting[box] = False
                    near = index.query(polygons[box], "intersects")
                    near = near[waiting[near]]
                    shared = shapely.area(shapely.intersection(polygons[box], polygons[near]))
                    waiting[near] = shared / (areas[box] + areas[near] - shared) <= _THRESHOLD
            return torch.tensor(kept)

        return call

    return Contest(
        lambda: nms_rotated(boxes, scores, _THRESHOLD)[1],
        {"shapely": Peer(indexed_shapely)},
        inputs=[boxes, scores],
    )
