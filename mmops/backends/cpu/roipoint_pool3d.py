"""Sampling the points in each box. A task is a box."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.containment import BLOCK, Scene, find_in_cloud, index_clouds, prepare
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, as_array, empty
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count


@backend.kernel("roipoint_pool3d", dtypes=WIDE_DTYPES)
def roipoint_pool3d(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    pooled = empty((*boxes.shape[:2], samples, 3 + features.shape[2]), features.dtype)
    is_empty, scene = empty(boxes.shape[:2], torch.int32), prepare(points, boxes)
    threads = thread_count(2 * pooled.numel() + is_empty.numel() * points.shape[1])
    arrays = as_array(pooled), as_array(is_empty), as_array(features)
    run_tasks(_sample, threads, *arrays, scene, index_clouds(scene))
    return pooled, is_empty


@kernel
def _sample(
    queue: Array, pooled: Array, is_empty: Array, features: Array, scene: Scene, indexes: Array
) -> None:
    batch, boxes, samples, _ = pooled.shape
    found = indices(samples + BLOCK)
    task = take(queue)
    while task < batch * boxes:
        cloud, box = task // boxes, task % boxes
        count = find_in_cloud(found, indexes, scene, cloud, box, samples)
        is_empty[cloud, box] = count == 0
        if count == 0:
            clear(pooled[cloud, box])
        turn = 0
        for sample in range(samples if count else 0):
            row, point = pooled[cloud, box, sample], found[turn]
            for axis in range(3):
                row[axis] = scene.points[cloud, point, axis]
            source, target = features[cloud, point], row[3:]
            for channel in range(len(source)):
                target[channel] = source[channel]
            turn = turn + 1 if turn + 1 < count else 0
        task = take(queue)
