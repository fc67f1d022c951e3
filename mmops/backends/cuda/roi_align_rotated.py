"""RoIAlign of rotated boxes: the bins of `roi_align`, laid out about the box's centre and then turned."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.align import TURN_FIELDS, input_gradient, pool
from mmops.backends.cuda._pooling.bins import (
    EXTRA,
    Entries,
    X,
    Y,
    bins_to_fill,
    locate,
    pooling_kernel,
    write,
    write_image,
    write_samples,
)
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, scalar_like
from mmops.backends.cuda._runtime.launch import kernel
from mmops.backends.cuda._runtime.sums import fast_and_exact


@pooling_kernel("roi_align_rotated")
def roi_align_rotated(input: Tensor, rois: Tensor, *options: Any) -> Tensor:
    return pool(input, _turned_bins(input, rois, *options), "turned")


@fast_and_exact(roi_align_rotated)
def roi_align_rotated_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, *options: Any, exact: bool
) -> Tensor:
    return input_gradient(grad_output, input, _turned_bins(input, rois, *options), exact, "turned")


def _turned_bins(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, *options: int
) -> Tensor:
    return locate(_fill, input, rois, output_size, spatial_scale, *map(int, options), extra=TURN_FIELDS)


@kernel
def _fill(
    table: tl.tensor,
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    clockwise: tl.int32,
) -> None:
    entries, roi, row, column = bins_to_fill(table, count, rows, columns)
    box, real = rois + roi * 6, entries.real
    image, angle = tl.load(box, real, other=0.0), tl.load(box + 5, real, other=0.0)
    scale = scalar_like(spatial_scale, angle)
    x, y = tl.load(box + 1, real, other=0.0) * scale, tl.load(box + 2, real, other=0.0) * scale
    w, h = tl.load(box + 3, real, other=0.0) * scale, tl.load(box + 4, real, other=0.0) * scale
    finite = is_finite(x) & is_finite(y) & is_finite(w) & is_finite(h) & is_finite(angle)
    valid = write_image(entries, image, images, finite)

    x, y = tl.where(valid, x, 0.0) - 0.5 * aligned, tl.where(valid, y, 0.0) - 0.5 * aligned
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1.0)), tl.where(aligned != 0, h, tl.maximum(h, 1.0))
    angle = tl.where(valid, tl.where(clockwise != 0, -angle, angle), 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    write(entries, EXTRA, (y, x, cos, sin))
    area = 0.5 * (width - 1) - x, 0.5 * (height - 1) - y, 0.5 * (width + 1), 0.5 * (height + 1)
    _write_side(entries, Y, h, row, rows, valid, sampling_ratio, sin, cos, area)
    _write_side(entries, X, w, column, columns, valid, sampling_ratio, cos, -sin, area)


@triton.jit
def _write_side(
    entries: Entries,
    field: tl.constexpr,
    extent: tl.tensor,
    bin: tl.tensor,
    bins: tl.int32,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    along_x: tl.tensor,
    along_y: tl.tensor,
    area: tl.tuple,
) -> None:
    """Divide a side of each box. Samples count in `area`: its centre, from the box's, and its half sides."""
    middle = area[0] * along_x + area[1] * along_y
    reach = area[2] * tl.abs(along_x) + area[3] * tl.abs(along_y)
    size = divided(extent, bins)
    start = -0.5 * extent + bin * size
    write_samples(
        entries, field, start, size, valid, sampling_ratio, middle - reach, middle + reach, 4 * reach + 10
    )
