import numpy as np
import torch
from torch import Tensor

from mmops.bench.openvino_peer import import_openvino, on_openvino
from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.bench.workloads.box_iou_rotated import as_shapely, rotated_boxes
from mmops.ops.nms_rotated import nms_rotated

_THRESHOLD = 0.5


def _nearly_the_same(theirs: Tensor, ours: Tensor) -> None:
    """OpenVINO clips in float32, and so decides the odd pair otherwise than Shapely and mmops."""
    differing = set(theirs.tolist()) ^ set(ours.tolist())
    assert len(differing) <= len(ours) / 1000, f"{len(differing)} boxes are kept by only one"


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

    def openvino() -> Call:
        library, feed = import_openvino(), {"boxes": boxes[None], "scores": scores[None, None]}
        inputs = [library.opset15.parameter([*it.shape], np.float32, name=key) for key, it in feed.items()]
        options = np.int64(count), np.float32(_THRESHOLD), np.float32(0)
        kept = library.opset15.nms_rotated(*inputs, *options, sort_result_descending=False).output(0)
        call = on_openvino(library.Model([kept], inputs), feed)
        return lambda: call()[:, 2]

    return Contest(
        lambda: nms_rotated(boxes, scores, _THRESHOLD)[1],
        {"shapely": Peer(indexed_shapely), "openvino": Peer(openvino, compare=_nearly_the_same)},
        inputs=[boxes, scores],
    )
