"""Adding to each pixel the samples at its own box. An image is one RoI, with a bin for each pixel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._pooling.bilinear import add_sample, spread, tap_weights, taps_at
from mmops.backends.cuda._pooling.templates import Steps
from mmops.backends.cuda._pooling.tiles import Maps, Place, Pooling, Tile, pixel_offset, too_large
from mmops.backends.cuda._runtime.arithmetic import is_finite, load_widened, scalar_like
from mmops.backends.cuda._runtime.launch import FLOATS
from mmops.backends.cuda._runtime.sums import add_to, fast_and_exact
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS


@backend.kernel(
    "rotated_feature_align",
    dtypes=FLOATS,
    memory_format=BOTH_FORMATS,
    unsupported=lambda features, *_: too_large(features.shape, 0),
)
def rotated_feature_align(features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    return _STEPS.forward(Pooling(features, boxes, features.shape[2:], samples=points), scale, points)


@fast_and_exact(rotated_feature_align, stand_ins=True)
def rotated_feature_align_backward(
    grad_output: Tensor, features: Tensor, boxes: Tensor, scale: float, points: int, exact: bool
) -> Tensor:
    pooling = Pooling(features, boxes, features.shape[2:], backward=True, samples=points)
    return _STEPS.backward(grad_output, pooling, exact, scale, points)


class _Box(NamedTuple):
    """Each pair is y and x. `along_w` and `along_h` lead from the centre to the middle of a side."""

    own_pixel: tl.tensor
    points: tl.tensor
    centre: tl.tuple
    along_w: tl.tuple
    along_h: tl.tuple


@triton.jit
def _locate(boxes: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple) -> tl.tuple:
    box, points = boxes + place.number.to(tl.int64) * 5, options[1]
    has_corners = place.real & (points > 1)
    angle = tl.load(box + 4, has_corners, other=0.0)
    scale = scalar_like(options[0], angle)
    y, x = tl.load(box, place.real, other=0.0) * scale, tl.load(box + 1, place.real, other=0.0) * scale
    w = tl.load(box + 2, has_corners, other=0.0) * scale * 0.5
    h = tl.load(box + 3, has_corners, other=0.0) * scale * 0.5
    cos, sin = tl.cos(angle), tl.sin(angle)
    w_y, w_x, h_y, h_x = w * sin, w * cos, h * cos, -h * sin
    finite = is_finite(tl.abs(y) + tl.abs(w_y) + tl.abs(h_y)) & is_finite(
        tl.abs(x) + tl.abs(w_x) + tl.abs(h_x)
    )
    image = tl.where(place.real & finite, place.roi.to(tl.int32), -1)
    return image, _Box(pixel_offset(place.row, place.column, maps), points, (y, x), (w_y, w_x), (h_y, h_x))


@triton.jit
def _taps_of(box: _Box, point: tl.int32, tile: Tile, maps: Maps) -> tl.tuple:
    """Point 0 is the centre, and the others are the corners."""
    w = tl.where(point == 0, 0.0, tl.where((point == 1) | (point == 4), 1.0, -1.0))
    h = tl.where(point == 0, 0.0, tl.where(point < 3, 1.0, -1.0))
    y = box.centre[0] + w * box.along_w[0] + h * box.along_h[0]
    x = box.centre[1] + w * box.along_w[1] + h * box.along_h[1]
    return taps_at(y, tile.valid, maps.height), taps_at(x, tile.valid, maps.width)


@triton.jit
def _pool(total: tl.tensor, input: tl.tensor, box: _Box, tile: Tile, maps: Maps) -> tl.tensor:
    total += load_widened(input + tile.origin + box.own_pixel, tile.mask & tile.valid)
    point = 0
    while point < box.points:
        y, x = _taps_of(box, point, tile, maps)
        total = add_sample(total, input, y, x, tile, maps)
        point += 1
    return total


@triton.jit
def _spread(sums: tl.tuple, gradient: tl.tensor, input: None, box: _Box, tile: Tile, maps: Maps) -> None:
    add_to(sums, tile.origin + box.own_pixel, gradient, tile.mask & tile.valid)
    point = 0
    while point < box.points:
        y, x = _taps_of(box, point, tile, maps)
        spread(sums, gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)
        point += 1


_STEPS = Steps(_locate, _pool, _spread)
