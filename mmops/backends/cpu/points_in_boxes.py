"""Points in boxes. A task indexes one block of points, and asks that index for each box."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.containment import (
    BLOCK,
    WORD,
    WORK_PER_POINT,
    Scene,
    find_in_block,
    index_block,
    index_size,
    prepare,
)
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, empty, flat
from mmops.backends.cpu._runtime.scratch import alike, clear, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count


@backend.kernel("points_in_boxes_part", dtypes=WIDE_DTYPES)
def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    return _marked(empty(points.shape[:2], torch.int32), points, boxes)


@backend.kernel("points_in_boxes_all", dtypes=WIDE_DTYPES)
def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    return _marked(empty((*points.shape[:2], boxes.shape[1]), torch.int32), points, boxes)


def _marked(result: Tensor, points: Tensor, boxes: Tensor) -> Tensor:
    threads = thread_count(points.shape[0] * points.shape[1] * (WORK_PER_POINT + boxes.shape[1]))
    run_tasks(_mark, threads, flat(result), prepare(points, boxes), result.dim() == 3)
    return result


@kernel
def _mark(queue: Array, result: Array, scene: Scene, every_box: bool) -> None:
    (batch, count, _), boxes = scene.points.shape, scene.boxes.shape[1]
    blocks, columns = -(-count // BLOCK), boxes if every_box else 1
    index, found, slabs = indices(index_size(scene)), indices(BLOCK), alike(scene.spans, 2 * WORD)
    task = take(queue)
    while task < batch * blocks:
        cloud, block = task // blocks, task % blocks
        index_block(index, slabs, scene, cloud, block)
        marks = result[cloud * count * columns : (cloud + 1) * count * columns]
        own = marks[block * BLOCK * columns : (block + 1) * BLOCK * columns]
        if every_box:
            clear(own)
        else:
            for at in range(len(own)):
                own[at] = -1
        for box in range(boxes - 1, -1, -1):  # The first box writes last.
            for at in range(find_in_block(found, index, scene, cloud, block, box)):
                if every_box:
                    marks[found[at] * boxes + box] = 1
                else:
                    marks[found[at]] = box
        task = take(queue)
