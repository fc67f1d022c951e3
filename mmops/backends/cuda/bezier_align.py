"""BezierAlign: the upright bins of RoIAlign, each at its own place between two curves."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.align import averaged, each_pixel_once
from mmops.backends.cuda._pooling.bins import Axis, samples_near_map
from mmops.backends.cuda._pooling.templates import Steps
from mmops.backends.cuda._pooling.tiles import Maps, Place, Pooling, Tile, image_of, pooling_kernel
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, scalar_like
from mmops.backends.cuda._runtime.sums import fast_and_exact


@pooling_kernel("bezier_align")
def bezier_align(input: Tensor, beziers: Tensor, output_size: Sequence[int], *options: Any) -> Tensor:
    return _STEPS.forward(Pooling(input, beziers, output_size), *options)


@fast_and_exact(bezier_align, stand_ins=True)
def bezier_align_backward(
    grad_output: Tensor,
    input: Tensor,
    beziers: Tensor,
    output_size: Sequence[int],
    *options: Any,
    exact: bool,
) -> Tensor:
    return _STEPS.backward(grad_output, Pooling(input, beziers, output_size, backward=True), exact, *options)


@triton.jit
def _cubic(
    first: tl.tensor, STRIDE: tl.constexpr, t: tl.tensor, scale: tl.tensor, real: tl.tensor
) -> tl.tuple:
    """Return one coordinate of a curve at `t`, and the distance between its ends."""
    p0 = tl.load(first, real, other=0.0) * scale
    p1 = tl.load(first + STRIDE, real, other=0.0) * scale
    p2 = tl.load(first + 2 * STRIDE, real, other=0.0) * scale
    p3 = tl.load(first + 3 * STRIDE, real, other=0.0) * scale
    s = 1 - t
    return s * s * s * p0 + 3 * t * s * s * p1 + 3 * t * t * s * p2 + t * t * t * p3, tl.abs(p0 - p3)


@triton.jit
def _span(first: tl.tensor, place: Place, bins: tl.int32, scale: tl.tensor, aligned: tl.int32) -> tl.tuple:
    """Return each bin's start and size along the axis of the coordinate at `first`."""
    t = divided(place.column.to(scale.dtype), place.columns)
    down = divided(place.row.to(scale.dtype), place.rows)
    top, top_extent = _cubic(first, 2, t, scale, place.real)
    bottom, bottom_extent = _cubic(first + 14, -2, t, scale, place.real)
    size = divided(tl.maximum(tl.maximum(top_extent, bottom_extent), 1.0 - aligned), bins)
    return bottom * down + top * (1 - down) - 0.5 * aligned - 0.5 * size, size


@triton.jit
def _samples(start: tl.tensor, size: tl.tensor, valid: tl.tensor, ratio: tl.int32, length: tl.int32) -> Axis:
    """Unlike RoIAlign's, a bin of no size has a sample."""
    axis = samples_near_map(start, size, valid, ratio, -1.0, length, 2.0 * length + 10)
    return Axis(
        axis.start,
        axis.size,
        axis.grid,
        axis.first,
        tl.maximum(axis.count, (valid & (size == 0)).to(tl.int32)),
    )


@triton.jit
def _locate(beziers: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple) -> tl.tuple:
    spatial_scale, ratio, aligned = options
    row = beziers + place.roi * 17
    index = tl.load(row, place.real, other=0.0)
    scale = scalar_like(spatial_scale, index)
    left, width = _span(row + 1, place, place.columns, scale, aligned)
    top, height = _span(row + 2, place, place.rows, scale, aligned)
    image = image_of(index, images, place.real & is_finite(left) & is_finite(top))
    down = _samples(top, height, image >= 0, ratio, maps.height)
    return image, (down, _samples(left, width, image >= 0, ratio, maps.width))


@triton.jit
def _pool(zeros: tl.tensor, input: tl.tensor, axes: tl.tuple, tile: Tile, maps: Maps) -> tl.tensor:
    down, across = axes
    return averaged(each_pixel_once(zeros, (input,), down, across, tile, maps, False), down, across)


@triton.jit
def _spread(sums: tl.tuple, gradient: tl.tensor, input: None, axes: tl.tuple, tile: Tile, maps: Maps) -> None:
    down, across = axes
    each_pixel_once(averaged(gradient, down, across), sums, down, across, tile, maps, True)


_STEPS = Steps(_locate, _pool, _spread)
