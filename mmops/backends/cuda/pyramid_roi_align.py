"""RoIAlign over a pyramid. Each level has a launch that skips the others' RoIs, so the host never waits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._pooling.align import Sampling, input_gradient, offset_gradient, pool
from mmops.backends.cuda._pooling.tiles import Pooling, too_large
from mmops.backends.cuda._runtime.launch import FLOATS
from mmops.backends.cuda._runtime.sums import fast_and_exact
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS


def _levels(*args: Any, backward: bool = False) -> list[tuple[Pooling, Sampling]]:
    *inputs, rois, offset, output_size, scales, ratio, aligned, gamma, min_sizes = args
    areas = [-math.inf, *[size * size for size in min_sizes], math.nan]
    return [
        (
            Pooling(inputs[number], rois, output_size, backward, share=1 / len(scales)),
            Sampling(offset, scale, ratio, gamma, int(aligned), "avg", True, *areas[number : number + 2]),
        )
        for number, scale in enumerate(scales)
    ]


def _unsupported(*args: Any) -> str | None:
    *inputs, rois, _, (rows, columns), scales, _, _, _, _ = args
    reasons = [too_large(each.shape, rois.shape[0] * rows * columns) for each in inputs[: len(scales)]]
    return next(filter(None, reasons), None)


@backend.kernel("pyramid_roi_align", dtypes=FLOATS, memory_format=BOTH_FORMATS, unsupported=_unsupported)
def pyramid_roi_align(*args: Any) -> Tensor:
    finest, *others = _levels(*args)
    pooled = pool(*finest)
    for level in others:
        pool(*level, into=pooled)
    return pooled


@fast_and_exact(pyramid_roi_align, stand_ins=True)
def pyramid_roi_align_backward(
    grad_output: Tensor, *args: Any, needs_grad: Sequence[bool], exact: bool
) -> list[Tensor | None]:
    grads: list[Tensor | None] = [None] * len(needs_grad)
    by_offset = []
    arranged: dict[bool, Tensor] = {}  # The levels that read one format share one copy.
    for number, (pooling, sampling) in enumerate(_levels(*args, backward=True)):
        if pooling.planar not in arranged:
            arranged[pooling.planar] = pooling.arranged(grad_output)
        upstream = arranged[pooling.planar]
        if needs_grad[number]:
            grads[number] = input_gradient(upstream, pooling, sampling, exact)
        if sampling.offset is not None and needs_grad[-1]:
            by_offset.append(offset_gradient(upstream, sampling.offset, pooling, sampling))
    if by_offset:
        grads[-1] = functools.reduce(torch.add, by_offset)
    return grads
