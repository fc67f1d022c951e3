"""The table that tells the pooling kernels where each bin lies.

A small kernel of each op fills it, one thread a bin. The pooling kernels have many threads on each bin,
which would all repeat that work; and with the table, one set of them serves every op.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import divided
from mmops.backends.cuda._runtime.launch import FLOATS, Launcher, blocks
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS

_BLOCK = tl.constexpr(128)
_MOST_INDICES = 2**31 - 2**8
_LONGEST_SIDE = 2**24  # Beyond it, float32 has no number for some pixels.

# The table's rows: the image, or -1 for a bin that is NaN; an `Axis` for y and for x; and any of the op's.
Y, X, EXTRA = tl.constexpr(1), tl.constexpr(6), tl.constexpr(11)
COUNT = tl.constexpr(4)  # Within an `Axis`.


def pooling_kernel(op: str) -> Any:
    """Register a kernel that takes maps, RoIs, any further tensors, and then the output size."""
    return backend.kernel(op, dtypes=FLOATS, memory_format=BOTH_FORMATS, unsupported=_too_large)


def _too_large(input: Tensor, rois: Tensor, *rest: Any) -> str | None:
    images, _, height, width = input.shape
    rows, columns = next(each for each in rest if isinstance(each, tuple | list))
    if max(height, width) > _LONGEST_SIDE:
        return f"takes maps of at most {_LONGEST_SIDE} pixels a side, got {height}x{width}"
    if (most := max(images * height * width, len(rois) * rows * columns)) > _MOST_INDICES:
        return f"takes at most {_MOST_INDICES} pixels or bins for each channel, got {most}"
    return None


def locate(
    filler: Launcher, input: Tensor, rois: Tensor, output_size: Sequence[int], *options: Any, extra: int = 0
) -> Tensor:
    """Return the table, `(fields, K, h, w)`, in the dtype of `rois`."""
    table = rois.new_empty(EXTRA.value + extra, len(rois), *output_size)
    images, _, height, width = input.shape
    count = bin_count(table)
    filler[blocks(count, _BLOCK.value)](table, rois, count, *output_size, images, height, width, *options)
    return table


def bin_count(table: Tensor) -> int:
    return table.numel() // len(table)


class Entries(NamedTuple):
    """Some bins' places in the table's first row. Bins are numbered through all RoIs."""

    pointer: tl.tensor
    real: tl.tensor
    stride: tl.tensor


class Axis(NamedTuple):
    """Along one side of each bin: `count` samples from number `first` of `grid` can touch the map."""

    start: tl.tensor
    size: tl.tensor
    grid: tl.tensor
    first: tl.tensor
    count: tl.tensor


@triton.jit
def bins_to_fill(table: tl.tensor, count: tl.int32, rows: tl.int32, columns: tl.int32) -> tl.tuple:
    """Return a filler's `Entries`, and their RoIs, rows and columns."""
    bin = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    entries = Entries(table + bin, bin < count, count.to(tl.int64))
    return entries, (bin // columns // rows).to(tl.int64), bin // columns % rows, bin % columns


@triton.jit
def write(entries: Entries, field: tl.constexpr, values: tl.tuple) -> None:
    for at in tl.static_range(len(values)):
        tl.store(entries.pointer + (field + at) * entries.stride, values[at], entries.real)


@triton.jit
def read(entries: Entries, field: tl.constexpr) -> tl.tensor:
    return tl.load(entries.pointer + field * entries.stride, entries.real, other=0.0)


@triton.jit
def write_image(entries: Entries, image: tl.tensor, images: tl.int32, finite: tl.tensor) -> tl.tensor:
    """Return which bins can be pooled. The others must get no samples."""
    number = tl.where((image >= 0) & (image < 2147483648.0), image, -1.0).to(tl.int32)
    valid = finite & (number >= 0) & (number < images)
    write(entries, 0, (tl.where(valid, number, -1),))
    return valid


@triton.jit
def write_samples(
    entries: Entries,
    field: tl.constexpr,
    start: tl.tensor,
    size: tl.tensor,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    map_start: tl.tensor,
    map_end: tl.tensor,
    most: tl.tensor,
) -> None:
    """Write an `Axis` without the adaptive samples that are well off the map, which bounds every loop.

    They are over half a pixel apart. `most` caps their count where rounding hides that.
    """
    start, size = tl.where(valid, start, 0.0), tl.where(valid, size, 0.0)
    if sampling_ratio > 0:
        first = tl.full(size.shape, 0.0, size.dtype)
        grid = first + sampling_ratio
        count = tl.where(valid, grid, 0.0)
    else:
        wanted = tl.maximum(tl.ceil(size), 0.0)
        grid = tl.maximum(wanted, 1.0)
        step = divided(tl.where(wanted > 1, size, 1.0), grid)
        first = tl.minimum(tl.maximum(tl.floor(divided(map_start - start, step)) - 2, 0.0), wanted)
        last = tl.minimum(tl.ceil(divided(map_end - start, step)) + 2, wanted)
        count = tl.minimum(tl.where(last > first, last - first, 0.0), most)
    write(entries, field, (start, size, grid, first, count))


@triton.jit
def read_axis(entries: Entries, field: tl.constexpr) -> Axis:
    return Axis(
        read(entries, field),
        read(entries, field + 1),
        read(entries, field + 2),
        read(entries, field + 3),
        read(entries, field + COUNT).to(tl.int32),
    )
