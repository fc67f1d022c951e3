"""BorderAlign. Each quarter of an image's channels is a map of its own, and a bin is one side of one box."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._pooling.bilinear import add_sample, spread, tap_weights, taps_at
from mmops.backends.cuda._pooling.templates import Steps
from mmops.backends.cuda._pooling.tiles import Maps, Place, Pooling, Tile, beats, too_large
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS
from mmops.backends.cuda._runtime.sums import fast_and_exact


def _quartered(input: Tensor) -> tuple[int, int, int, int]:
    images, channels, height, width = input.shape
    return 4 * images, channels // 4, height, width


@backend.kernel(
    "border_align",
    dtypes=FLOATS,
    unsupported=lambda input, boxes, _: too_large(_quartered(input), boxes.numel()),
)
def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    pooling = Pooling(input.view(_quartered(input)), boxes, boxes.shape[1:], samples=pool_size + 1)
    return _STEPS.forward(pooling, samples=pool_size + 1)


@fast_and_exact(border_align)
def border_align_backward(
    grad_output: Tensor, input: Tensor, boxes: Tensor, pool_size: int, exact: bool
) -> Tensor:
    pooling = Pooling(input.view(_quartered(input)), boxes, boxes.shape[1:], True, pool_size + 1)
    return _STEPS.backward(grad_output, pooling, exact, samples=pool_size + 1).reshape(input.shape)


class _Line(NamedTuple):
    """A side along x or y. Its last sample is `end` itself, lest it be rounded off the map."""

    start: tl.tensor
    step: tl.tensor
    end: tl.tensor
    steps: tl.tensor


@triton.jit
def _line(start: tl.tensor, end: tl.tensor, real: tl.tensor, steps: tl.int32) -> _Line:
    first, last = tl.load(start, real, other=0.0), tl.load(end, real, other=0.0)
    return _Line(first, divided(last - first, steps), last, steps)


@triton.jit
def _locate(boxes: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple) -> tl.tuple:
    side, steps = place.column, options[1] - 1
    box, is_level = boxes + (place.number - side), side % 2 == 0
    near = side // 2 * 2
    y = _line(box + near + 1, box + tl.where(is_level, near, 2 - near) + 1, place.real, steps)
    x = _line(box + near, box + tl.where(is_level, 2 - near, near), place.real, steps)
    image = tl.where(
        place.real & is_finite(y.step) & is_finite(x.step), 4 * place.roi.to(tl.int32) + side, -1
    )
    return image, (y, x)


@triton.jit
def _taps_of(lines: tl.tuple, sample: tl.tensor, wanted: tl.tensor, maps: Maps) -> tl.tuple:
    y, x = lines
    at_y = tl.where(sample == y.steps, y.end, y.start + sample * y.step)
    at_x = tl.where(sample == x.steps, x.end, x.start + sample * x.step)
    return taps_at(at_y, wanted, maps.height), taps_at(at_x, wanted, maps.width)


@triton.jit
def _first_largest(zeros: tl.tensor, input: tl.tensor, lines: tl.tuple, tile: Tile, maps: Maps) -> tl.tuple:
    """Return the first largest sample, and its number."""
    best, winner = zeros - float("inf"), tl.zeros(zeros.shape, tl.int32)
    sample = 0
    while sample <= lines[0].steps:
        y, x = _taps_of(lines, sample, tile.valid, maps)
        value = add_sample(zeros, input, y, x, tile, maps)
        better = beats(value, best)
        best, winner = tl.where(better, value, best), tl.where(better, sample, winner)
        sample += 1
    return best, winner


@triton.jit
def _pool(zeros: tl.tensor, input: tl.tensor, lines: tl.tuple, tile: Tile, maps: Maps) -> tl.tensor:
    return _first_largest(zeros, input, lines, tile, maps)[0]


@triton.jit
def _spread(
    sums: tl.tuple, gradient: tl.tensor, input: tl.tensor, lines: tl.tuple, tile: Tile, maps: Maps
) -> None:
    _, winner = _first_largest(zero_sums(tile.mask.shape, input), input, lines, tile, maps)
    y, x = _taps_of(lines, winner, tile.valid, maps)
    spread(sums, gradient, y, x, tap_weights(y), tap_weights(x), tile, maps)


_STEPS = Steps(_locate, _pool, _spread, spread_reads_input=True)
