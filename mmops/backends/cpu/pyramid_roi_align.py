"""RoIAlign over a pyramid. Each level's RoIs are pooled straight into their rows of the one result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch, upright_average, upright_forward
from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.memory import Array, flat


class _Level(NamedTuple):
    input: Tensor
    call: Pooling
    chosen: Array  # The numbers of its RoIs.


def _split(*args: Any) -> tuple[list[_Level], Tensor, Tensor | None]:
    """Return the op's arguments as levels, RoIs and offsets."""
    *inputs, rois, offset, output_size, scales, ratio, aligned, gamma, min_sizes = args
    _, x1, y1, x2, y2 = flat(rois).reshape(-1, 5).T
    with np.errstate(all="ignore"):
        areas = (x2 - x1) * (y2 - y1)
        level_of_roi = (areas >= np.square(min_sizes).astype(areas.dtype)[:, None]).sum(0)
    levels = [
        _Level(
            input,
            launch.describe(input, output_size, scale, ratio, aligned, gamma),
            np.flatnonzero(level_of_roi == number),
        )
        for number, (input, scale) in enumerate(zip(inputs, scales, strict=False))
    ]
    return levels, rois, offset


@backend.kernel("pyramid_roi_align", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def pyramid_roi_align(*args: Any) -> Tensor:
    levels, rois, offset = _split(*args)
    pooled = launch.empty_result(levels[0].input, len(rois), levels[0].call)
    for input, call, chosen in levels:
        if len(chosen):
            upright_forward.pool_into(pooled, input, rois, offset, call, chosen)
    return pooled


@pyramid_roi_align.backward(deterministic=True, stand_ins=True)
def pyramid_roi_align_backward(
    grad_output: Tensor, *args: Any, needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    levels, rois, offset = _split(*args)
    grads: list[Tensor | None] = [None] * len(needs_grad)
    if offset is not None and needs_grad[-1]:  # First, so that its copies of the levels are freed in time.
        by_offset = memory.empty(offset.shape, rois.dtype)
        for input, call, chosen in levels:
            if len(chosen):
                upright_average.fill_offset_gradient(
                    by_offset, grad_output, input, rois, offset, call, chosen
                )
        grads[-1] = by_offset.to(offset.dtype)
    for number, (input, call, chosen) in enumerate(levels):
        if needs_grad[number]:
            grads[number] = (
                upright_average.input_gradient(grad_output, input, rois, offset, call, chosen)
                if len(chosen)
                else torch.zeros_like(input)
            )
    return grads
