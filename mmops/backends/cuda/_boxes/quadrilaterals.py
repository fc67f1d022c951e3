"""The overlap of quadrilaterals, convex or not.

One of a pair is cut along a diagonal. Each half is mapped to the unit triangle, and the other's outline is
clamped to that. All of it is float64: a thin half sends corners far out along both axes.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._boxes.polygons import clamped, load_column, prepared
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import kernel

# Four corners, in an order whose first diagonal lies inside; the bounds x1, y1, x2, y2; and twice the area,
# which is NaN if a corner is not finite.
FIELDS = tl.constexpr(13)
BOUNDS, AREA = tl.constexpr(8), tl.constexpr(12)


def prepare(boxes: Tensor, others: Tensor | None = None) -> Tensor:
    """Return a float64 row of `FIELDS` for each of `boxes`, and then for each of `others`."""
    return prepared(_prepare, FIELDS.value, boxes, others, 8)


@kernel
def _prepare(
    shapes: tl.tensor,
    boxes: tl.tensor,
    others: tl.tensor,
    split: tl.int64,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    box = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lists = boxes, others, split, count
    a = load_column(lists, box, 0, 8), load_column(lists, box, 1, 8)
    b = load_column(lists, box, 2, 8), load_column(lists, box, 3, 8)
    c = load_column(lists, box, 4, 8), load_column(lists, box, 5, 8)
    d = load_column(lists, box, 6, 8), load_column(lists, box, 7, 8)
    a, b, c, d = _untangled(a, b, c, d)
    shape, real, finite = shapes + box * FIELDS, box < count, box >= 0
    for axis in tl.static_range(2):
        values = a[axis], b[axis], c[axis], d[axis]
        for corner in tl.static_range(4):
            tl.store(shape + 2 * corner + axis, values[corner], real)
            finite &= is_finite(values[corner])
        low = tl.minimum(tl.minimum(a[axis], b[axis]), tl.minimum(c[axis], d[axis]))
        high = tl.maximum(tl.maximum(a[axis], b[axis]), tl.maximum(c[axis], d[axis]))
        tl.store(shape + BOUNDS + axis, low, real)
        tl.store(shape + BOUNDS + 2 + axis, high, real)
    area = tl.abs(_turn(a, b, c) + _turn(a, c, d))
    tl.store(shape + AREA, tl.where(finite, tl.where(area > 0, area, 0.0), float("nan")), real)


@triton.jit
def _turn(a: tl.tuple, b: tl.tuple, c: tl.tuple) -> tl.tensor:
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


@triton.jit
def _opposed(turn: tl.tensor, other: tl.tensor) -> tl.tensor:
    return ((turn > 0) & (other < 0)) | ((turn < 0) & (other > 0))


@triton.jit
def _either(condition: tl.tensor, point: tl.tuple, other: tl.tuple) -> tl.tuple:
    return tl.where(condition, point[0], other[0]), tl.where(condition, point[1], other[1])


@triton.jit
def _untangled(a: tl.tuple, b: tl.tuple, c: tl.tuple, d: tl.tuple) -> tl.tuple:
    """Order the corners so that no sides cross, and the diagonal from the first corner lies inside."""
    wrong = _opposed(_turn(a, b, c), _turn(a, c, d))
    crossed = wrong & _opposed(_turn(a, b, d), _turn(b, c, d))
    middle = crossed & _opposed(_turn(a, b, c), _turn(a, b, d))
    b, c = _either(middle, c, b), _either(middle, b, c)
    c, d = _either(crossed & ~middle, d, c), _either(crossed & ~middle, c, d)
    shift = wrong & ~crossed
    return _either(shift, b, a), _either(shift, c, b), _either(shift, d, c), _either(shift, a, d)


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
    first, second = first + row * FIELDS, second + (split + column) * FIELDS
    area, other_area = tl.load(first + AREA), tl.load(second + AREA)
    near = (area > 0) & (other_area > 0)
    for axis in tl.static_range(BOUNDS, BOUNDS + 2):
        near &= tl.load(first + axis) <= tl.load(second + axis + 2)
        near &= tl.load(second + axis) <= tl.load(first + axis + 2)
    result = tl.where((area != area) | (other_area != other_area), float("nan"), 0.0).to(tl.float64)
    if tl.max(near.to(tl.int32)) > 0:
        shared = tl.full(near.shape, 0.0, tl.float64)
        for half in range(2):
            shared += shared_with_triangle(first, second, half, 4)
        share = shared / area
        result = tl.where(near, clamped(share if IOF else share / (1 + other_area / area - share)), result)
    return result.to(WORK)


@triton.jit
def spoke(origin: tl.tensor, point: tl.tensor) -> tl.tuple:
    return tl.load(point) - tl.load(origin), tl.load(point + 1) - tl.load(origin + 1)


@triton.jit
def _in_unit_triangle(point: tl.tuple, u: tl.tuple, v: tl.tuple, per_scale: tl.tensor) -> tl.tuple:
    return (point[0] * v[1] - point[1] * v[0]) * per_scale, (u[0] * point[1] - u[1] * point[0]) * per_scale


@triton.jit
def shared_with_triangle(
    first: tl.tensor, second: tl.tensor, half: tl.int32, CORNERS: tl.constexpr
) -> tl.tensor:
    """Return twice the area that the second, of any number of corners, shares with a half of the first."""
    u, v = spoke(first, first + 2 * half + 2), spoke(first, first + 2 * half + 4)
    scale = u[0] * v[1] - u[1] * v[0]
    per_scale = 1 / scale
    x, y = _in_unit_triangle(spoke(first, second + 2 * (CORNERS - 1)), u, v, per_scale)
    area = tl.full(x.shape, 0.0, tl.float64)
    travel = area
    for corner in range(CORNERS):
        next_x, next_y = _in_unit_triangle(spoke(first, second + 2 * corner), u, v, per_scale)
        mean, width = _under_side(x, y, next_x, next_y)
        area, travel, x, y = tl.fma(mean, width, area), travel + tl.abs(width), next_x, next_y
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    return tl.where(tl.abs(area) > 2.0**-49 * travel, 2 * tl.abs(area * scale), 0.0)


@triton.jit
def _under_side(x: tl.tensor, y: tl.tensor, next_x: tl.tensor, next_y: tl.tensor) -> tl.tuple:
    """Return the mean height and the signed width of the part of the unit triangle that lies under a side."""
    left = clamped(x)
    width = clamped(next_x) - left
    steepness = tl.where(width != 0, (next_y - y) / (next_x - x), 0.0)
    # Going from the nearer end, a corner that has diverged takes no digits from the other.
    nearer = tl.abs(x) <= tl.abs(next_x)
    start = tl.where(nearer, y, next_y) + (left - tl.where(nearer, x, next_x)) * steepness
    rise, top = width * steepness, 1 - left
    # Clamped y is linear between the points where the side meets the bottom and the top.
    at_bottom, at_top = clamped(-start / rise), clamped((top - start) / (rise + width))
    ends = 0.0, tl.minimum(at_bottom, at_top), tl.maximum(at_bottom, at_top), 1.0
    mean = tl.full(x.shape, 0.0, tl.float64)
    for part in tl.static_range(3):
        middle = 0.5 * (ends[part] + ends[part + 1])
        height = tl.minimum(clamped(tl.fma(middle, rise, start)), top - middle * width)
        mean = tl.fma(ends[part + 1] - ends[part], height, mean)
    return mean, width
