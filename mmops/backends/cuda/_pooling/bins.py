"""Where the bins of an RoI lie, and which of their samples can touch the map."""

from typing import NamedTuple

import triton
import triton.language as tl

from mmops.backends.cuda._pooling.tiles import Maps, Place, image_of
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, scalar_like


class Axis(NamedTuple):
    """Along one side of each bin: `count` samples from number `first` of `grid` can touch the map."""

    start: tl.tensor
    size: tl.tensor
    grid: tl.tensor
    first: tl.tensor
    count: tl.tensor


@triton.jit
def locate(
    rois: tl.tensor,
    offset: tl.tensor,
    place: Place,
    images: tl.int32,
    maps: Maps,
    options: tl.tuple,
    TURNED: tl.constexpr,
) -> tl.tuple:
    """Return each bin's image, its `Axis` down and across, and its RoI's frame.

    The axes of a turned RoI run along its own sides, from its centre, and its frame is the centre's y and
    x, and the angle's cosine and sine. An upright one's is how far an offset of 1 moves a bin in x and y.
    """
    if TURNED:
        image, down, across, frame = _turned(rois + place.roi * 6, place, images, maps, options)
    else:
        image, down, across, frame = _upright(rois + place.roi * 5, offset, place, images, maps, options)
    return image, down, across, frame


@triton.jit
def _upright(
    box: tl.tensor, offset: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple
) -> tl.tuple:
    spatial_scale, sampling_ratio, gamma, aligned = options
    index = tl.load(box, place.real, other=0.0)
    scale = scalar_like(spatial_scale, index)
    left, width, finite_x = _span(box + 1, place.real, scale, aligned)
    top, height, finite_y = _span(box + 2, place.real, scale, aligned)
    pull_x, pull_y = scalar_like(gamma, width) * width, scalar_like(gamma, height) * height
    pull_x, pull_y = tl.where(is_finite(pull_x), pull_x, 0.0), tl.where(is_finite(pull_y), pull_y, 0.0)
    if offset is not None:
        moves = offset + offset_index(place)
        left += pull_x * tl.load(moves, place.real, other=0.0).to(left.dtype)
        top += pull_y * tl.load(moves + place.rows * place.columns, place.real, other=0.0).to(top.dtype)
    width, height = divided(width, place.columns), divided(height, place.rows)
    left, top = left + place.column * width, top + place.row * height
    image = image_of(index, images, place.real & finite_x & finite_y & is_finite(left) & is_finite(top))
    down = samples_near_map(
        top, height, image >= 0, sampling_ratio, -1.0, maps.height, 2.0 * maps.height + 10
    )
    across = samples_near_map(
        left, width, image >= 0, sampling_ratio, -1.0, maps.width, 2.0 * maps.width + 10
    )
    return image, down, across, (pull_x, pull_y)


@triton.jit
def offset_index(place: Place) -> tl.tensor:
    """Return where the bins' x lies in `(K, 2, h, w)` offsets."""
    return (place.roi * 2 * place.rows + place.row) * place.columns + place.column


@triton.jit
def _span(corner: tl.tensor, real: tl.tensor, scale: tl.tensor, aligned: tl.int32) -> tl.tuple:
    """Return an upright RoI's start and extent along one axis, and whether its end is finite."""
    start = tl.load(corner, real, other=0.0) * scale - 0.5 * aligned
    end = tl.load(corner + 2, real, other=0.0) * scale - 0.5 * aligned
    return start, tl.where(aligned != 0, end - start, tl.maximum(end - start, 1.0)), is_finite(end)


@triton.jit
def _turned(box: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple) -> tl.tuple:
    spatial_scale, sampling_ratio, direction, aligned = options
    real = place.real
    index, angle = tl.load(box, real, other=0.0), tl.load(box + 5, real, other=0.0)
    scale = scalar_like(spatial_scale, angle)
    x, y = tl.load(box + 1, real, other=0.0) * scale, tl.load(box + 2, real, other=0.0) * scale
    w, h = tl.load(box + 3, real, other=0.0) * scale, tl.load(box + 4, real, other=0.0) * scale
    finite = is_finite(x) & is_finite(y) & is_finite(w) & is_finite(h) & is_finite(angle)
    image = image_of(index, images, real & finite)
    valid = image >= 0

    x, y = tl.where(valid, x, 0.0) - 0.5 * aligned, tl.where(valid, y, 0.0) - 0.5 * aligned
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1.0)), tl.where(aligned != 0, h, tl.maximum(h, 1.0))
    angle = tl.where(valid, angle * scalar_like(direction, angle), 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    width, height = maps.width, maps.height
    area = 0.5 * (width - 1) - x, 0.5 * (height - 1) - y, 0.5 * (width + 1), 0.5 * (height + 1)
    down = _turned_side(h, place.row, place.rows, valid, sampling_ratio, sin, cos, area)
    across = _turned_side(w, place.column, place.columns, valid, sampling_ratio, cos, -sin, area)
    return image, down, across, (y, x, cos, sin)


@triton.jit
def _turned_side(
    extent: tl.tensor,
    bin: tl.tensor,
    bins: tl.int32,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    along_x: tl.tensor,
    along_y: tl.tensor,
    area: tl.tuple,
) -> Axis:
    """Divide a side of each box. Samples count in `area`: its centre, from the box's, and its half sides."""
    middle = area[0] * along_x + area[1] * along_y
    reach = area[2] * tl.abs(along_x) + area[3] * tl.abs(along_y)
    size = divided(extent, bins)
    start = -0.5 * extent + bin * size
    return samples_near_map(
        start, size, valid, sampling_ratio, middle - reach, middle + reach, 4 * reach + 10
    )


@triton.jit
def samples_near_map(
    start: tl.tensor,
    size: tl.tensor,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    map_start: tl.tensor,
    map_end: tl.tensor,
    most: tl.tensor,
) -> Axis:
    """Leave out the adaptive samples that are well off the map, which bounds every loop.

    They are over half a pixel apart. `most` caps their count where rounding hides that.
    """
    start, size = tl.where(valid, start, 0.0), tl.where(valid, size, 0.0)
    wanted = tl.maximum(tl.ceil(size), 0.0)
    grid = tl.maximum(wanted, 1.0)
    step = divided(tl.where(wanted > 1, size, 1.0), grid)
    first = tl.minimum(tl.maximum(tl.floor(divided(map_start - start, step)) - 2, 0.0), wanted)
    last = tl.minimum(tl.ceil(divided(map_end - start, step)) + 2, wanted)
    count = tl.minimum(tl.where(last > first, last - first, 0.0), most).to(tl.int32)
    adaptive = sampling_ratio == 0
    return Axis(
        start,
        size,
        tl.where(adaptive, grid, sampling_ratio.to(grid.dtype)),
        tl.where(adaptive, first, 0.0),
        tl.where(adaptive, count, tl.where(valid, sampling_ratio, 0)),
    )
