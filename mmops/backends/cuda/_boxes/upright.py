"""The overlap of axis-aligned boxes."""

import triton
import triton.language as tl

from mmops.backends.cuda._runtime.arithmetic import divided, is_finite


@triton.jit
def measure(
    first: tl.tensor,
    second: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    offset: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
) -> tl.tensor:
    """The step for `measure_pairs` and `suppress`. It gives NaN where a corner is not finite."""
    x1, y1, x2, y2, area = _load(first + 4 * row, offset, WORK)
    other_x1, other_y1, other_x2, other_y2, other_area = _load(second + 4 * column, offset, WORK)
    width = tl.maximum(tl.minimum(x2, other_x2) - tl.maximum(x1, other_x1) + offset, 0.0)
    height = tl.maximum(tl.minimum(y2, other_y2) - tl.maximum(y1, other_y1) + offset, 0.0)
    shared, both = width * height, area + other_area
    # Most pairs share nothing, and a GPU's exact division takes its slow path for a zero.
    share = divided(
        tl.where(shared > 0, shared, 1.0), tl.where(shared > 0, area if IOF else both - shared, 1.0)
    )
    return tl.where(both == both, tl.where(shared > 0, share, 0.0), float("nan"))


@triton.jit
def _load(box: tl.tensor, offset: tl.int64, WORK: tl.constexpr) -> tl.tuple:
    x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    x1, y1, x2, y2 = x1.to(WORK), y1.to(WORK), x2.to(WORK), y2.to(WORK)
    finite = is_finite(x1) & is_finite(y1) & is_finite(x2) & is_finite(y2)
    return x1, y1, x2, y2, tl.where(finite, (x2 - x1 + offset) * (y2 - y1 + offset), float("nan"))
