"""Building a pooling op's forward and backward kernels from what it does with one bin.

An op brings these steps:

- `workspace_size(call)` returns a `WorkspaceSize`.
- `locate_roi(regions, roi, call)` returns the RoI's `geometry`: whatever its bins share.
- `pool_bin(tile, at, image, channels, work, geometry, bin, call)` puts so many `channels` at `tile[at]`.
- `scatter_bin(tile, at, sums, image, channels, work, geometry, bin, call)` adds the gradient at `tile[at]`
  to `sums`. It may overwrite that gradient.

`image` and `sums` are `Image`s, and `work` is a `Workspace`. `tile` has a row of channels for each of several
bins, so that they go to and from NCHW together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from mmops.backends.cpu._pooling.bins import Bin, Pooling, next_bin
from mmops.backends.cpu._pooling.launch import CHANNELS_PER_TASK
from mmops.backends.cpu._pooling.taps import gather, scatter
from mmops.backends.cpu._pooling.windows import window_of
from mmops.backends.cpu._runtime.jit import Step, kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import alike, clear, indices, scratch
from mmops.backends.cpu._runtime.threads import take, thread_number
from mmops.backends.cpu._simd import LANES, Vector, is_nan, prefetch, where, whole_vectors
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, read_rows, write_rows
from mmops.backends.cpu._simd.matrix import Matrix

# Each op has its own.
Regions: TypeAlias = Any
Geometry: TypeAlias = Any


class Image(NamedTuple):
    """Channel `c` of pixel `y, x` is `data[origin + y * row_stride + x * pixel_stride + c]`."""

    data: Array
    origin: int
    row_stride: int
    pixel_stride: int


class Workspace(NamedTuple):
    """A thread's scratch arrays, for an op's steps, which can't allocate."""

    integers: Array
    floats: Array
    lookup: Array  # More integers.


class WorkspaceSize(NamedTuple):
    entries: int  # Of both `integers` and `floats`.
    lookup: int


@step
def bins_in_tile(row_stride: int, channels_last: bool) -> int:
    """A 7x7 RoI in one tile fills whole cache lines of NCHW."""
    return 1 if channels_last else 4 * LANES if row_stride <= 512 else LANES


@step
def _prefetch_bin(pooled: Array, roi: int, number: int, call: Pooling) -> None:
    """Fetch a bin's worth of an RoI's result, so that writing a whole tile does not wait for memory."""
    at = (roi * call.bins_y * call.bins_x + number) * call.channels
    for line in range(at, at + call.channels, LANES):
        prefetch(pooled, line)


@step
def workspace_for_maxima(call: Pooling) -> WorkspaceSize:
    """The backward of max pooling finds a bin's maxima again, and keeps them in `floats`."""
    return WorkspaceSize(CHANNELS_PER_TASK, 1)


@step
def larger(values: Vector, largest: Vector) -> Vector:
    """As in torch, a NaN is the largest."""
    return where((values > largest) | is_nan(values), values, largest)


def forward_kernel(workspace_size: Step, locate_roi: Step, pool_bin: Step) -> Callable[..., None]:
    """Return a kernel for `launch.forward`."""

    @kernel
    def forward(
        queue: Array,
        pooled: Array,
        channels_last: bool,
        input: Array,
        by_window: bool,
        boxes: Array,
        offset: Array,
        regions: Regions,
        call: Pooling,
    ) -> None:
        """A task is one RoI. `input` is NHWC, unless each RoI transposes its own window of it."""
        channels, bins, area = call.channels, call.bins_y * call.bins_x, call.height * call.width
        output, planes = (
            FeatureMaps(pooled, channels, bins, channels_last),
            FeatureMaps(input, channels, area, False),
        )
        tile_stride, size = whole_vectors(channels), workspace_size(call)
        in_tile = bins_in_tile(tile_stride, channels_last)
        tile = scratch(input, min(in_tile, bins) * tile_stride)
        tile_rows = Matrix(tile, 0, tile_stride)
        work = Workspace(indices(size.entries), scratch(input, size.entries), indices(size.lookup))
        roi = take(queue)
        while 5 * roi < len(boxes):
            item = int(boxes[5 * roi])
            pixels, origin, row_stride = input, item * area * channels, call.width * channels
            if by_window:
                (top, bottom), (left, right) = window_of(boxes, offset, roi, call)
                row_stride = (right - left) * channels
                pixels, origin = (
                    alike(input, (bottom - top) * row_stride),
                    -top * row_stride - left * channels,
                )
                for y in range(top, bottom):
                    line = Matrix(pixels, (y - top) * row_stride, channels)
                    read_rows(
                        line, planes, item, (y * call.width + left, y * call.width + right), (0, channels)
                    )
            image = Image(pixels, origin, row_stride, channels)
            geometry, bin, first = locate_roi(regions, roi, call), Bin(0, 0), 0
            for number in range(bins):
                _prefetch_bin(pooled, roi, number + channels_last, call)
                pool_bin(tile, (number - first) * tile_stride, image, channels, work, geometry, bin, call)
                bin, end = next_bin(bin, call), number + 1
                if end == min(first + in_tile, bins):
                    write_rows(tile_rows, output, roi, (first, end), (0, channels))
                    first = end
            roi = take(queue)

    return forward


def backward_kernel(workspace_size: Step, locate_roi: Step, scatter_bin: Step) -> Callable[..., None]:
    """Return a kernel for `launch.backward`."""

    @kernel
    def backward(
        queue: Array,
        all_sums: Array,
        per_task: int,
        grad_input: FeatureMaps,
        grad_output: FeatureMaps,
        input: Array,
        order: Array,
        boxes: Array,
        regions: Regions,
        call: Pooling,
    ) -> None:
        """A task is `per_task` channels of one image, whose gradient it adds up in its part of `all_sums`.

        It goes through the RoIs in a fixed order, so the result is the same for any number of threads.
        """
        bins, area, parts = call.bins_y * call.bins_x, call.height * call.width, -(-call.channels // per_task)
        own = thread_number(queue) * area * per_task
        sums = all_sums[own : own + area * per_task]
        in_tile, size = bins_in_tile(per_task, grad_output.channels_last), workspace_size(call)
        tile = scratch(sums, in_tile * per_task)
        work = Workspace(indices(size.entries), scratch(sums, size.entries), indices(size.lookup))
        tile_rows, target = Matrix(tile, 0, per_task), Image(sums, 0, call.width * per_task, per_task)
        clear(tile)
        task = take(queue)
        while task < call.images * parts:
            item, channel = task // parts, task % parts * per_task
            count = min(per_task, call.channels - channel)
            image = Image(
                input, item * area * call.channels + channel, call.width * call.channels, call.channels
            )
            channels = channel, channel + count
            clear(sums)
            for roi in order:
                if int(boxes[5 * roi]) != item:
                    continue
                geometry, bin, first, end = locate_roi(regions, roi, call), Bin(0, 0), 0, 0
                for number in range(bins):
                    if number == end:
                        first, end = number, min(number + in_tile, bins)
                        read_rows(tile_rows, grad_output, roi, (first, end), channels)
                    scatter_bin(
                        tile, (number - first) * per_task, target, image, count, work, geometry, bin, call
                    )
                    bin = next_bin(bin, call)
            write_rows(Matrix(sums, 0, per_task), grad_input, item, (0, area), channels)
            task = take(queue)

    return backward


def averaging_kernels(
    workspace_size: Step, locate_roi: Step, taps_of: Step
) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return both kernels of an op whose bins are weighted sums.

    `taps_of(work, slopes, image, geometry, bin, call)` returns a bin's `Taps`. Here `slopes` is None.
    """

    @step
    def pool_bin(
        tile: Array,
        at: int,
        image: Image,
        channels: int,
        work: Workspace,
        geometry: Geometry,
        bin: Bin,
        call: Pooling,
    ) -> None:
        gather(
            channels, (tile, at, image.data, image.origin, taps_of(work, None, image, geometry, bin, call))
        )

    @step
    def scatter_bin(
        tile: Array,
        at: int,
        sums: Image,
        image: Image,
        channels: int,
        work: Workspace,
        geometry: Geometry,
        bin: Bin,
        call: Pooling,
    ) -> None:
        scatter(channels, (tile, at, sums.data, taps_of(work, None, sums, geometry, bin, call)))

    return forward_kernel(workspace_size, locate_roi, pool_bin), backward_kernel(
        workspace_size, locate_roi, scatter_bin
    )
