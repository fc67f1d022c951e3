"""The even-odd rule, for a tile of points and quadrilaterals."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.pairs import measure_pairs
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("points_in_polygons", dtypes=FLOATS)
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    result = points.new_empty((points.shape[0], polygons.shape[0]), dtype=torch.float32)
    return measure_pairs(result, points, polygons, _holds, 0, torch.float32, False, "points_in_polygons")


@triton.jit
def _holds(
    points: tl.tensor,
    polygons: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    option: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
) -> tl.tensor:
    """Count the sides that cross the ray from the point toward +x. In float64, a point on one gives 0."""
    x, y = tl.load(points + 2 * row).to(tl.float64), tl.load(points + 2 * row + 1).to(tl.float64)
    corners = polygons + 8 * column
    end_x, end_y = tl.load(corners + 6) - x, tl.load(corners + 7) - y
    inside = tl.zeros(end_x.shape, tl.int1)
    refused = inside
    for corner in tl.static_range(4):
        start_x, start_y = end_x, end_y
        end_x, end_y = tl.load(corners + 2 * corner) - x, tl.load(corners + 2 * corner + 1) - y
        turn = start_x * end_y - start_y * end_x
        inside ^= ((start_y > 0) != (end_y > 0)) & ((turn > 0) == (end_y > 0))
        refused |= ~is_finite(turn) | ((turn == 0) & (start_x * end_x + start_y * end_y <= 0))
    return (inside & ~refused).to(WORK)
