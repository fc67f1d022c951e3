"""Locating the bins of upright RoIs, each of which an offset may move."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.bins import X, Y, bins_to_fill, locate, write_image, write_samples
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, scalar_like
from mmops.backends.cuda._runtime.launch import kernel


def upright_bins(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float = 0.0,
    *,
    aligned: bool = True,
) -> Tensor:
    return locate(_fill, input, rois, output_size, offset, spatial_scale, sampling_ratio, gamma, int(aligned))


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
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    gamma: tl.float64,
    aligned: tl.int32,
) -> None:
    entries, roi, row, column = bins_to_fill(table, count, rows, columns)
    image = tl.load(rois + roi * 5, entries.real, other=0.0)
    scale = scalar_like(spatial_scale, image)
    left, roi_width, finite_x = _side(rois + roi * 5 + 1, entries.real, scale, aligned)
    top, roi_height, finite_y = _side(rois + roi * 5 + 2, entries.real, scale, aligned)
    if offset is not None:
        moves = offset + (roi * 2 * rows + row) * columns + column
        left += _shift(moves, entries.real, roi_width, gamma)
        top += _shift(moves + rows * columns, entries.real, roi_height, gamma)
    bin_width, bin_height = divided(roi_width, columns), divided(roi_height, rows)
    left, top = left + column * bin_width, top + row * bin_height
    valid = write_image(entries, image, images, finite_x & finite_y & is_finite(left) & is_finite(top))
    write_samples(entries, Y, top, bin_height, valid, sampling_ratio, -1.0, height, 2.0 * height + 10)
    write_samples(entries, X, left, bin_width, valid, sampling_ratio, -1.0, width, 2.0 * width + 10)


@triton.jit
def _side(corner: tl.tensor, real: tl.tensor, scale: tl.tensor, aligned: tl.int32) -> tl.tuple:
    """Return an RoI's start and extent along one axis, and whether its end is finite."""
    start = tl.load(corner, real, other=0.0) * scale - 0.5 * aligned
    end = tl.load(corner + 2, real, other=0.0) * scale - 0.5 * aligned
    return start, tl.where(aligned != 0, end - start, tl.maximum(end - start, 1.0)), is_finite(end)


@triton.jit
def _shift(offset: tl.tensor, real: tl.tensor, extent: tl.tensor, gamma: tl.float64) -> tl.tensor:
    pull = scalar_like(gamma, extent) * extent
    return tl.where(is_finite(pull), pull, 0.0) * tl.load(offset, real, other=0.0).to(extent.dtype)
