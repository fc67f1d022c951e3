"""The IoU of aligned rotated boxes, and its gradient: what the second box's sides sweep within the first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.rotated import FIELDS, RADIUS, in_unit_square, overlap, prepare
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES
from mmops.backends.cuda.box_iou_rotated import box_iou_rotated

_NOISE = tl.constexpr(2.0**-46)


@backend.kernel("diff_iou_rotated_2d", dtypes=FLOATS)
def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    return box_iou_rotated(box1, box2, "iou", True, True).view(box1.shape[:2])


@diff_iou_rotated_2d.backward(deterministic=True)
def diff_iou_rotated_2d_backward(grad_output: Tensor, box1: Tensor, box2: Tensor) -> tuple[Tensor, Tensor]:
    grad1, grad2, count = torch.empty_like(box1), torch.empty_like(box2), grad_output.numel()
    block, _, warps = TILE_SIZES["diff_iou_rotated_backward"]
    shapes = prepare(box1, True, box2)
    _gradients[blocks(count, block)](
        grad1,
        grad2,
        grad_output,
        shapes,
        count,
        block,
        num_warps=warps,
        **NO_SPILLS,
    )
    return grad1, grad2


@triton.jit
def _span_inside(start: tl.tensor, side: tl.tensor) -> tl.tuple:
    """Along one axis, return where a side enters and leaves 0..1, and its weight: a half on the border."""
    parallel, depth = tl.abs(side) <= _NOISE, tl.minimum(start, 1 - start)
    at_0, at_1 = tl.where(parallel, 0.0, -start / side), tl.where(parallel, 1.0, (1 - start) / side)
    weight = tl.where(parallel & (depth <= _NOISE), tl.where(depth < -_NOISE, 0.0, 0.5), 1.0)
    return tl.maximum(tl.minimum(at_0, at_1), 0.0), tl.minimum(tl.maximum(at_0, at_1), 1.0), weight


@triton.jit
def _part_inside(x: tl.tensor, y: tl.tensor, dx: tl.tensor, dy: tl.tensor) -> tl.tuple:
    """Return the share of a side that lies in the unit square, and its middle from the square's centre."""
    across, down = _span_inside(x, dx), _span_inside(y, dy)
    enters, leaves = tl.maximum(across[0], down[0]), tl.minimum(across[1], down[1])
    middle = tl.where(leaves > enters, (enters + leaves) / 2, 0.0)
    length = tl.where(leaves > enters, (leaves - enters) * across[2] * down[2], 0.0)
    return length, x + middle * dx - 0.5, y + middle * dy - 0.5


@kernel
def _gradients(
    grad1: tl.tensor,
    grad2: tl.tensor,
    upstream: tl.tensor,
    shapes: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first = shapes + tl.minimum(row, count - 1) * FIELDS
    second = first + count * FIELDS
    xs, ys, ratio = in_unit_square(first, second, row < 0, tl.float64)
    aspect = tl.load(first + 2) * tl.load(first + 7)

    # Sums over the parts of sides inside, of how much area each sweeps under each motion.
    zero = tl.full((BLOCK,), 0.0, tl.float64)
    shift_x, shift_y, grow_x, grow_y, turn, along_w, along_h = zero, zero, zero, zero, zero, zero, zero
    for corner in tl.static_range(4):
        dx, dy = xs[(corner + 1) % 4] - xs[corner], ys[(corner + 1) % 4] - ys[corner]
        length, x, y = _part_inside(xs[corner], ys[corner], dx, dy)
        nx, ny = length * dy, -length * dx
        shift_x, shift_y, grow_x, grow_y = shift_x + nx, shift_y + ny, grow_x + nx * x, grow_y + ny * y
        turn += nx * y / aspect - ny * x * aspect
        along_w, along_h = along_w + length * (1 - corner % 2), along_h + length * (corner % 2)

    iou = overlap(first, second, tl.float64, False)
    per_w, per_h, cos, sin = tl.load(first + 6), tl.load(first + 7), tl.load(first + 4), tl.load(first + 5)
    by_share, by_ratio = (1 + iou) * (1 + iou) / (1 + ratio), iou * (1 + iou) * ratio / (1 + ratio)
    shift_x, shift_y, turn = by_share * shift_x * per_w, by_share * shift_y * per_h, by_share * turn
    by_x, by_y = shift_x * cos - shift_y * sin, shift_x * sin + shift_y * cos
    lever = by_x * (tl.load(second + 1) - tl.load(first + 1)) - by_y * (tl.load(second) - tl.load(first))
    by_w = (by_share * ratio * along_h / 2 - by_ratio) * tl.load(second + 6)
    by_h = (by_share * ratio * along_w / 2 - by_ratio) * tl.load(second + 7)
    one = (-by_x, -by_y, (by_ratio - by_share * grow_x) * per_w, (by_ratio - by_share * grow_y) * per_h, turn)
    other = (by_x, by_y, by_w, by_h, lever - turn)
    scale = tl.load(upstream + row, row < count, other=0.0)
    meet = (tl.load(first + RADIUS) + tl.load(second + RADIUS) > 0) & (iou + along_w + along_h > 0)
    for column in tl.static_range(5):  # The other pairs get 0, or NaN.
        tl.store(grad1 + 5 * row + column, tl.where(meet, one[column], iou) * scale, row < count)
        tl.store(grad2 + 5 * row + column, tl.where(meet, other[column], iou) * scale, row < count)
