"""NMS that tells which kept box suppressed each box. The boxes come by falling score."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.bvh import (
    TINY,
    Forest,
    Shapes,
    build_forest,
    find_leaves,
    found_size,
    slot_of,
    start_search,
    tree_of,
)
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._simd import LANES, lane_bits, lowest_bit

_FEWEST_FOR_TREE = 600


@backend.kernel("nms_match", dtypes=memory.WIDE_DTYPES)
def nms_match(boxes: Tensor, iou_threshold: float) -> Tensor:
    corners, leaders = flat(boxes), np.arange(len(boxes))
    fewest = math.inf if iou_threshold < TINY else _FEWEST_FOR_TREE  # At 0, boxes match however far apart.
    shapes = Shapes(corners, corners[:0], 0, iou_threshold)
    forest = build_forest(shapes, leaders, np.array([0, len(boxes)]), fewest, 1)
    _match(leaders, corners, forest, iou_threshold)
    return to_tensor(leaders)


@kernel
def _match(leaders: Array, boxes: Array, forest: Forest, threshold: float) -> None:
    tree, offset = tree_of(forest, 0, len(leaders)), boxes.dtype.type(0)
    table, leader_at = scratch(boxes, BOX_FIELDS * LANES * tree.leaves), indices(LANES * tree.leaves)
    found, matched = indices(found_size(tree)), indices(tree.leaves)  # A bit for each slot.
    start_search(found)
    clear(table)
    clear(matched)
    for row in range(len(leaders)):
        pack_box(table, slot_of(tree, row), read_box(boxes, row, offset))
    for row in range(len(leaders)):
        slot = slot_of(tree, row)
        if matched[slot >> 4] >> (slot & 15) & 1:
            leaders[row] = leader_at[slot]
            continue
        box, (begin, end) = packed_box(table, slot), find_leaves(found, tree, row, True)
        for at in range(begin, end):
            leaf = found[at]
            new = lane_bits(iou(box, packed_boxes(table, leaf * LANES), offset) >= threshold) & ~matched[leaf]
            matched[leaf] |= new
            while new:
                leader_at[leaf * LANES + lowest_bit(new)], new = row, new & (new - 1)
