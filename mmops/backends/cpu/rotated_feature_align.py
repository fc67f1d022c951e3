"""Adding to each pixel the samples at its own box. A slot is a pixel."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch, points
from mmops.backends.cpu._pooling.points import Sampling, interpolate, sample_at, spread
from mmops.backends.cpu._pooling.templates import Image
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Real, load, load_first, splat, store


@backend.kernel("rotated_feature_align", dtypes=memory.WIDE_DTYPES, memory_format=launch.FORMATS)
def rotated_feature_align(features: Tensor, boxes: Tensor, scale: float, count: int) -> Tensor:
    call = points.describe(features, 1, count, scale)
    return points.forward(_forward, features, boxes, call, features.shape[2:])


@rotated_feature_align.backward(deterministic=True, stand_ins=True)
def rotated_feature_align_backward(
    grad_output: Tensor, features: Tensor, boxes: Tensor, scale: float, count: int
) -> Tensor:
    return points.backward(
        _backward, grad_output, features, boxes, points.describe(features, 1, count, scale)
    )


class _Points(NamedTuple):
    """A box's centre, and then its corners."""

    are_finite: bool
    y: tuple[Real, ...]
    x: tuple[Real, ...]


@step
def _points_of(boxes: Array, slot: int, call: Sampling) -> _Points:
    real, at = boxes.dtype.type, 5 * slot
    y, x = boxes[at] * real(call.scale), boxes[at + 1] * real(call.scale)
    if call.samples == 1:
        return _Points(math.isfinite(y) and math.isfinite(x), (y, y, y, y, y), (x, x, x, x, x))
    w, h = boxes[at + 2] * real(call.scale) * real(0.5), boxes[at + 3] * real(call.scale) * real(0.5)
    cos, sin = math.cos(boxes[at + 4]), math.sin(boxes[at + 4])
    w_y, w_x, h_y, h_x = w * sin, w * cos, h * cos, -h * sin
    return _Points(
        math.isfinite(abs(y) + abs(w_y) + abs(h_y)) and math.isfinite(abs(x) + abs(w_x) + abs(h_x)),
        (y, y + w_y + h_y, y - w_y + h_y, y - w_y - h_y, y + w_y - h_y),
        (x, x + w_x + h_x, x - w_x + h_x, x - w_x - h_x, x + w_x - h_x),
    )


@step
def _own_pixel(image: Image, slot: int, call: Sampling) -> int:
    return image.origin + slot % (call.height * call.width) * image.pixel_stride


@step
def _pool_slot(
    tile: Array, at: int, image: Image, channels: int, boxes: Array, slot: int, call: Sampling
) -> None:
    (are_finite, y, x), own = _points_of(boxes, slot, call), _own_pixel(image, slot, call)
    for channel in range(0, channels, LANES):
        values = load_first(image.data, own + channel, channels - channel)
        store(tile, at + channel, values if are_finite else splat(tile, math.nan))
    for number in range(call.samples):
        sample = sample_at(y[number], x[number], image, boxes, call)
        if sample.is_on_map:
            for channel in range(0, channels, LANES):
                values = interpolate(image.data, sample, channel, channels - channel)
                store(tile, at + channel, load(tile, at + channel) + values)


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
    (are_finite, y, x), own = _points_of(boxes, slot, call), _own_pixel(sums, slot, call)
    if not are_finite:
        return
    for channel in range(0, channels, LANES):
        store(sums.data, own + channel, load(sums.data, own + channel) + load(tile, at + channel))
    for number in range(call.samples):
        sample = sample_at(y[number], x[number], sums, boxes, call)
        if sample.is_on_map:
            for channel in range(0, channels, LANES):
                spread(sums.data, sample, channel, load(tile, at + channel))


_forward, _backward = points.forward_kernel(_pool_slot), points.backward_kernel(_scatter_slot)
