"""BorderAlign. A slot is one side of one box."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch, points
from mmops.backends.cpu._pooling.points import Sample, Sampling, interpolate, sample_at, spread
from mmops.backends.cpu._pooling.templates import Image, larger
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Real, any_lane, is_nan, load, splat, store, where, whole_vectors

_TOP, _LEFT, _BOTTOM, _RIGHT = range(4)


@backend.kernel("border_align", dtypes=memory.WIDE_DTYPES, memory_format=launch.FORMATS)
def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    return points.forward(_forward, input, boxes, points.describe(input, 4, pool_size + 1), boxes.shape[1:])


@border_align.backward(deterministic=True)
def border_align_backward(grad_output: Tensor, input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    call = points.describe(input, 4, pool_size + 1)
    return points.backward(_backward, grad_output, input, boxes, call, reads_input=True)


class _Line(NamedTuple):
    """A side along x or y. Its last sample is `end` itself, lest it be rounded off the map."""

    start: Real
    step: Real
    end: Real


@step
def _side_of(boxes: Array, slot: int, call: Sampling) -> tuple[_Line, _Line]:
    side, steps = slot % 4, boxes.dtype.type(call.samples - 1)
    near, far = (slot - side, slot - side + 2) if side < _BOTTOM else (slot - side + 2, slot - side)
    is_level = side in (_TOP, _BOTTOM)
    y, end_y = boxes[near + 1], boxes[near + 1 if is_level else far + 1]
    x, end_x = boxes[near], boxes[far if is_level else near]
    return _Line(y, (end_y - y) / steps, end_y), _Line(x, (end_x - x) / steps, end_x)


@step
def _sample_along(y: _Line, x: _Line, number: int, image: Image, boxes: Array, call: Sampling) -> Sample:
    steps, is_last = boxes.dtype.type(number), number == call.samples - 1
    at_y, at_x = (y.end, x.end) if is_last else (y.start + steps * y.step, x.start + steps * x.step)
    return sample_at(at_y, at_x, image, boxes, call)


@step
def _pool_slot(
    tile: Array, at: int, image: Image, channels: int, boxes: Array, slot: int, call: Sampling
) -> None:
    (y, x), zeros = _side_of(boxes, slot, call), splat(tile, 0.0)
    start = splat(tile, -math.inf if math.isfinite(y.step) and math.isfinite(x.step) else math.nan)
    for channel in range(0, channels, LANES):
        store(tile, at + channel, start)
    for number in range(call.samples):
        sample = _sample_along(y, x, number, image, boxes, call)
        for channel in range(0, channels, LANES):
            values = (
                interpolate(image.data, sample, channel, channels - channel) if sample.is_on_map else zeros
            )
            store(tile, at + channel, larger(values, load(tile, at + channel)))


@step
def _scatter_slot(
    tile: Array,
    at: int,
    sums: Image,
    image: Image,
    channels: int,
    work: Array,
    boxes: Array,
    slot: int,
    call: Sampling,
) -> None:
    """Find the winners again. `work` has the maxima, and then the number of each one's sample."""
    (y, x), zeros, winners = _side_of(boxes, slot, call), splat(tile, 0.0), whole_vectors(channels)
    if not (math.isfinite(y.step) and math.isfinite(x.step)):
        return
    for channel in range(0, channels, LANES):
        store(work, channel, splat(work, -math.inf))
        store(work, winners + channel, zeros)
    for number in range(call.samples):
        sample = _sample_along(y, x, number, image, boxes, call)
        for channel in range(0, channels, LANES):
            values = (
                interpolate(image.data, sample, channel, channels - channel) if sample.is_on_map else zeros
            )
            best = load(work, channel)
            wins = (values > best) | (is_nan(values) & (best == best))
            store(work, channel, where(wins, values, best))
            store(work, winners + channel, where(wins, number, load(work, winners + channel)))
    for number in range(call.samples):
        sample = _sample_along(y, x, number, sums, boxes, call)
        for channel in range(0, channels if sample.is_on_map else 0, LANES):
            has_won = load(work, winners + channel) == number
            if any_lane(has_won):
                spread(sums.data, sample, channel, where(has_won, load(tile, at + channel), 0))


_forward, _backward = points.forward_kernel(_pool_slot), points.backward_kernel(_scatter_slot)
