"""The overlap of rotated boxes.

One box of a pair is mapped to the unit square, and the other's outline is clamped to that. No crossing is
ever classified, so threads never diverge, and shared sides and corners are not special. The map needs
float64, which is slow on most cards; the clipping, which is most of the work, does not.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._boxes.polygons import clamped, load_column, prepared
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite
from mmops.backends.cuda._runtime.launch import kernel

# cx, cy, w, h, cos, sin, 1 / w, 1 / h, and the radius: negative for no area, and NaN if not finite.
FIELDS = tl.constexpr(9)
RADIUS = tl.constexpr(8)


def prepare(boxes: Tensor, clockwise: bool, others: Tensor | None = None) -> Tensor:
    """Return a float64 row of `FIELDS` for each of `boxes`, and then for each of `others`."""
    return prepared(_prepare, FIELDS.value, boxes, others, 5, 1 if clockwise else -1)


@kernel
def _prepare(
    shapes: tl.tensor,
    boxes: tl.tensor,
    others: tl.tensor,
    split: tl.int64,
    count: tl.int64,
    BLOCK: tl.constexpr,
    direction: tl.int32,
) -> None:
    box = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lists, real = (boxes, others, split, count), box < count
    cx, cy = load_column(lists, box, 0, 5), load_column(lists, box, 1, 5)
    w, h = load_column(lists, box, 2, 5), load_column(lists, box, 3, 5)
    angle = load_column(lists, box, 4, 5) * direction
    radius = tl.where(w * h > 0, 0.500001 * tl.sqrt(w * w + h * h), -float("inf"))
    finite = is_finite(cx) & is_finite(cy) & is_finite(w) & is_finite(h) & is_finite(angle)
    fields = (
        cx,
        cy,
        w,
        h,
        tl.cos(angle),
        tl.sin(angle),
        1 / w,
        1 / h,
        tl.where(finite, radius, float("nan")),
    )
    for field in tl.static_range(FIELDS):
        tl.store(shapes + box * FIELDS + field, fields[field], real)


@triton.jit
def measure(
    first: tl.tensor,
    second: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    split: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
) -> tl.tensor:
    """The step for `measure_pairs` and `suppress`. The second list starts at row `split` of its shapes."""
    return overlap(first + row * FIELDS, second + (split + column) * FIELDS, WORK, IOF)


@triton.jit
def overlap(first: tl.tensor, second: tl.tensor, WORK: tl.constexpr, IOF: tl.constexpr) -> tl.tensor:
    """Return the overlaps, clipped in the dtype `WORK`, of valid pointers to shapes, which broadcast."""
    x, y = tl.load(second) - tl.load(first), tl.load(second + 1) - tl.load(first + 1)
    radius, other_radius = tl.load(first + RADIUS), tl.load(second + RADIUS)
    reach = radius + other_radius
    near = (reach > 0) & (x * x + y * y <= reach * reach)
    result = tl.where((radius != radius) | (other_radius != other_radius), float("nan"), 0.0).to(WORK)
    if tl.max(near.to(tl.int32)) > 0:
        # In the frame of the larger box, the other's corners are far out along one axis at most, and then
        # their rounding does no harm.
        swap = (other_radius > radius) & (not IOF)
        xs, ys, ratio = in_unit_square(first, second, swap, WORK)
        share = _clipped_area(xs, ys)
        if not IOF:
            # A GPU's exact division takes its slow path for a zero.
            share = tl.where(share > 0, divided(tl.where(share > 0, share, 1.0), 1 + ratio - share), 0.0)
        result = tl.where(near, clamped(share), result)
    return result


@triton.jit
def _field(first: tl.tensor, second: tl.tensor, swap: tl.tensor, field: tl.constexpr) -> tl.tuple:
    one, other = tl.load(first + field), tl.load(second + field)
    return tl.where(swap, other, one), tl.where(swap, one, other)


@triton.jit
def in_unit_square(first: tl.tensor, second: tl.tensor, swap: tl.tensor, WORK: tl.constexpr) -> tl.tuple:
    """Return x and y of the second box's corners, and its area, where the first is the unit square."""
    cx, x = _field(first, second, swap, 0)
    cy, y = _field(first, second, swap, 1)
    w, h = _field(first, second, swap, 2)[1], _field(first, second, swap, 3)[1]
    cos, other_cos = _field(first, second, swap, 4)
    sin, other_sin = _field(first, second, swap, 5)
    per_w, per_h = _field(first, second, swap, 6)[0], _field(first, second, swap, 7)[0]
    turn_cos, turn_sin = cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos
    x, y = x - cx, y - cy
    x, y = ((x * cos + y * sin) * per_w).to(WORK) + 0.5, ((y * cos - x * sin) * per_h).to(WORK) + 0.5
    ux, uy = 0.5 * (w * turn_cos * per_w).to(WORK), 0.5 * (w * turn_sin * per_h).to(WORK)
    vx, vy = 0.5 * (h * turn_sin * per_w).to(WORK), 0.5 * (h * turn_cos * per_h).to(WORK)
    xs = (x - (ux - vx), x + (ux + vx), x + (ux - vx), x - (ux + vx))
    ys = (y - (uy + vy), y + (uy - vy), y + (uy + vy), y - (uy - vy))
    return xs, ys, 4 * (ux * vy + uy * vx)


@triton.jit
def _clipped_area(xs: tl.tuple, ys: tl.tuple) -> tl.tensor:
    """Return an outline's area within the unit square: clamped y, integrated over clamped x."""
    area = tl.full(xs[0].shape, 0.0, xs[0].dtype)
    travel = area
    for corner in tl.static_range(4):
        x, y, next_x, next_y = xs[corner], ys[corner], xs[(corner + 1) % 4], ys[(corner + 1) % 4]
        left = clamped(x)
        width, steepness = clamped(next_x) - left, (next_y - y) / (next_x - x)
        start, rise = tl.fma(left - x, steepness, y), width * steepness
        # Clamped y is linear between the points where the side meets the bottom and the top.
        per_rise = 1 / rise
        at_bottom, at_top = clamped(-start * per_rise), clamped((1 - start) * per_rise)
        low, high = tl.minimum(at_bottom, at_top), tl.maximum(at_bottom, at_top)
        mean = low * clamped(tl.fma(0.5 * low, rise, start))
        mean = tl.fma(high - low, clamped(tl.fma(0.5 * (low + high), rise, start)), mean)
        mean = tl.fma(1 - high, clamped(tl.fma(0.5 * (1 + high), rise, start)), mean)
        area, travel = tl.fma(mean, width, area), travel + tl.abs(width)
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    noise: tl.constexpr = 2.0**-21 if area.dtype.primitive_bitwidth == 32 else 2.0**-49
    return tl.where(tl.abs(area) > noise * travel, tl.abs(area), 0.0)
