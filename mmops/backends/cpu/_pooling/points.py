"""Building both kernels of an op that reduces a few bilinear samples to each pixel of its result.

Such a result has many pixels and no RoIs, so a task is a run of them. They are called slots here. Slot `n`
reads group `n % groups` of the map's channels. An op brings two steps:

- `pool_slot(tile, at, image, channels, boxes, slot, call)` puts so many `channels` at `tile[at]`.
- `scatter_slot(tile, at, sums, image, channels, work, boxes, slot, call)` adds the gradient at `tile[at]` to
  `sums`. `work` has room for two rows of channels.

`image` and `sums` are `Image`s of the slot's group, and `slot` counts through all images.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu._pooling.bins import Axis, neighbours_of
from mmops.backends.cpu._pooling.launch import CHANNELS_PER_TASK
from mmops.backends.cpu._pooling.templates import Image
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import Step, kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count, thread_number
from mmops.backends.cpu._simd import LANES, Real, Vector, fma, load, load_first, store, whole_vectors
from mmops.backends.cpu._simd.channels_last import as_channels_last
from mmops.backends.cpu._simd.feature_maps import (
    FeatureMaps,
    feature_maps,
    is_channels_last,
    read_rows,
    write_rows,
)
from mmops.backends.cpu._simd.matrix import Matrix

_SLOTS_PER_RUN = 4 * LANES


class Sampling(NamedTuple):
    """The sizes and options of a call."""

    images: int
    height: int
    width: int
    groups: int
    samples: int  # For each slot.
    scale: float


class Sample(NamedTuple):
    """The four pixels around a point, as indices into an `Image`'s data, and their weights."""

    is_on_map: bool
    at: tuple[int, int, int, int]
    weights: tuple[Real, Real, Real, Real]


def describe(input: Tensor, groups: int, samples: int, scale: float = 1.0) -> Sampling:
    images, _, height, width = input.shape
    return Sampling(images, height, width, groups, samples, scale)


def forward(
    kernel: Callable[..., None], input: Tensor, boxes: Tensor, call: Sampling, size: Sequence[int]
) -> Tensor:
    """Run a `forward_kernel`. `size` is the height and width of the result."""
    output = memory.empty(
        (call.images, input.shape[1] // call.groups, *size), input.dtype, _keeps(input, call)
    )
    run_tasks(
        kernel, _threads(output, call), feature_maps(output), as_channels_last(input), flat(boxes), call
    )
    return output


def backward(
    kernel: Callable[..., None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    call: Sampling,
    reads_input: bool = False,
) -> Tensor:
    """Run a `backward_kernel`, and return the input's gradient."""
    threads, channels = _threads(grad_output, call), grad_output.shape[1]
    most = CHANNELS_PER_TASK if call.groups == 1 else CHANNELS_PER_TASK // 2
    per_task = min(-(-channels // (-(-threads // call.images) * LANES)) * LANES, most)
    threads = min(threads, call.images * -(-channels // per_task))
    grad_input = memory.empty(input.shape, input.dtype, is_channels_last(input))
    sums = flat(memory.empty([threads * call.height * call.width * call.groups * per_task], input.dtype))
    maps = feature_maps(grad_input), feature_maps(grad_output)
    pixels = as_channels_last(input) if reads_input else sums[:0]
    run_tasks(kernel, threads, sums, per_task, *maps, pixels, flat(boxes), call)
    return grad_input


def _keeps(input: Tensor, call: Sampling) -> bool:
    """Tell whether the result is `channels_last`. That of several groups is no feature map."""
    return call.groups == 1 and is_channels_last(input)


def _threads(output: Tensor, call: Sampling) -> int:
    return thread_count((4 * call.samples + 8) * output.numel())


@step
def sample_at(y: Real, x: Real, image: Image, boxes: Array, call: Sampling) -> Sample:
    real, summed = boxes.dtype.type, image.data.dtype.type
    # A point is a bin of no size, with one sample.
    rows = neighbours_of(Axis(y, real(0), real(1)), real(0), 0, call.height, boxes)
    columns = neighbours_of(Axis(x, real(0), real(1)), real(0), 0, call.width, boxes)
    top, bottom = image.origin + rows.low * image.row_stride, image.origin + rows.high * image.row_stride
    left, right = columns.low * image.pixel_stride, columns.high * image.pixel_stride
    down, across = summed(rows.fraction), summed(columns.fraction)
    up, back = summed(1) - down, summed(1) - across
    return Sample(
        rows.low >= 0 and columns.low >= 0,
        (top + left, top + right, bottom + left, bottom + right),
        (up * back, up * across, down * back, down * across),
    )


@step
def interpolate(data: Array, sample: Sample, channel: int, remaining: int) -> Vector:
    """Return a vector of channels of a sample that is on the map."""
    _, at, weights = sample
    values = load_first(data, at[0] + channel, remaining) * weights[0]
    values = fma(load_first(data, at[1] + channel, remaining), weights[1], values)
    values = fma(load_first(data, at[2] + channel, remaining), weights[2], values)
    return fma(load_first(data, at[3] + channel, remaining), weights[3], values)


@step
def spread(sums: Array, sample: Sample, channel: int, gradient: Vector) -> None:
    _, at, weights = sample
    store(sums, at[0] + channel, fma(gradient, weights[0], load(sums, at[0] + channel)))
    store(sums, at[1] + channel, fma(gradient, weights[1], load(sums, at[1] + channel)))
    store(sums, at[2] + channel, fma(gradient, weights[2], load(sums, at[2] + channel)))
    store(sums, at[3] + channel, fma(gradient, weights[3], load(sums, at[3] + channel)))


@step
def _group_of(pixels: Array, item: int, channel: int, channels: int, slot: int, call: Sampling) -> Image:
    """View the group that a slot reads in NHWC maps, from one of its `channels` on."""
    stride = call.groups * channels
    origin = item * call.height * call.width * stride + slot % call.groups * channels + channel
    return Image(pixels, origin, call.width * stride, stride)


def forward_kernel(pool_slot: Step) -> Callable[..., None]:
    @kernel
    def forward(queue: Array, output: FeatureMaps, pixels: Array, boxes: Array, call: Sampling) -> None:
        channels, slots = output.channels, output.pixels
        stride, runs = whole_vectors(channels), -(-slots // _SLOTS_PER_RUN)
        tile = scratch(pixels, _SLOTS_PER_RUN * stride)
        task = take(queue)
        while task < call.images * runs:
            item, first = task // runs, task % runs * _SLOTS_PER_RUN
            end = min(first + _SLOTS_PER_RUN, slots)
            for slot in range(first, end):
                image = _group_of(pixels, item, 0, channels, slot, call)
                pool_slot(tile, (slot - first) * stride, image, channels, boxes, item * slots + slot, call)
            write_rows(Matrix(tile, 0, stride), output, item, (first, end), (0, channels))
            task = take(queue)

    return forward


def backward_kernel(scatter_slot: Step) -> Callable[..., None]:
    @kernel
    def backward(
        queue: Array,
        all_sums: Array,
        per_task: int,
        grad_input: FeatureMaps,
        grad_output: FeatureMaps,
        pixels: Array,
        boxes: Array,
        call: Sampling,
    ) -> None:
        """A task is `per_task` channels of each group of one image, so no sum depends on the threads."""
        channels, slots, area = grad_output.channels, grad_output.pixels, grad_input.pixels
        parts, stride = -(-channels // per_task), call.groups * per_task
        own = thread_number(queue) * area * stride
        sums = all_sums[own : own + area * stride]
        tile, work = scratch(sums, _SLOTS_PER_RUN * per_task), scratch(sums, 2 * per_task)
        clear(tile)
        task = take(queue)
        while task < call.images * parts:
            item, channel = task // parts, task % parts * per_task
            count = min(per_task, channels - channel)
            clear(sums)
            for first in range(0, slots, _SLOTS_PER_RUN):
                end = min(first + _SLOTS_PER_RUN, slots)
                read_rows(
                    Matrix(tile, 0, per_task), grad_output, item, (first, end), (channel, channel + count)
                )
                for slot in range(first, end):
                    target = _group_of(sums, 0, 0, per_task, slot, call)
                    image = _group_of(pixels, item, channel, channels, slot, call)
                    at = (slot - first) * per_task
                    scatter_slot(tile, at, target, image, count, work, boxes, item * slots + slot, call)
            for group in range(call.groups):
                rows, start = Matrix(sums, group * per_task, stride), group * channels + channel
                write_rows(rows, grad_input, item, (0, area), (start, start + count))
            task = take(queue)

    return backward
