"""Each box joins the first kept box that it overlaps enough, or is kept. The kept are tested 16 at a time."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._simd import LANES, first_lane, whole_vectors


@backend.kernel("nms_match", dtypes=memory.WIDE_DTYPES)
def nms_match(boxes: Tensor, iou_threshold: float) -> Tensor:
    leaders = np.empty(len(boxes), np.int64)
    _match(leaders, flat(boxes), iou_threshold)
    return to_tensor(leaders)


@kernel
def _match(leaders: Array, boxes: Array, iou_threshold: float) -> None:
    table, kept, count = scratch(boxes, BOX_FIELDS * whole_vectors(len(leaders))), indices(len(leaders)), 0
    offset = boxes.dtype.type(0)
    clear(table)
    for row in range(len(leaders)):
        box, match = read_box(boxes, row, offset), count
        for at in range(0, count, LANES):
            lane = first_lane(iou(box, packed_boxes(table, at), offset) >= iou_threshold)
            if lane < LANES:
                match = min(at + lane, count)
                break
        if match == count:
            pack_box(table, count, box)
            kept[count] = row
            count += 1
        leaders[row] = kept[match]
