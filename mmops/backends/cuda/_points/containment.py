"""Whether points lie in 3D boxes, and where."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import blocks, kernel

# A prepared box has the cosine and the sine for the yaw. The cosine is NaN if the box is not finite.
_FIELDS = tl.constexpr(8)
_BLOCK = 128


class Box(NamedTuple):
    x: tl.tensor
    y: tl.tensor
    bottom: tl.tensor
    dx: tl.tensor
    dy: tl.tensor
    dz: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


def prepare(boxes: Tensor, points: Tensor) -> Tensor:
    """Return the boxes for `load_box`, in the wider of the two dtypes."""
    count, dtype = boxes.numel() // 7, torch.promote_types(boxes.dtype, points.dtype)
    prepared = boxes.new_empty((count, _FIELDS.value), dtype=dtype)
    _prepare[blocks(count, _BLOCK)](prepared, boxes.to(dtype), count, _BLOCK)
    return prepared


@kernel
def _prepare(prepared: tl.tensor, boxes: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    box = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = box < count
    yaw = tl.load(boxes + box * 7 + 6, real, other=0.0)
    finite = is_finite(yaw)
    for field in tl.static_range(6):
        value = tl.load(boxes + box * 7 + field, real, other=0.0)
        finite &= is_finite(value)
        tl.store(prepared + box * _FIELDS + field, value, real)
    # Rounded from float64, these are the same in every library.
    angle = yaw.to(tl.float64)
    cos, sin = tl.where(finite, tl.cos(angle), float("nan")), tl.sin(angle)
    tl.store(prepared + box * _FIELDS + 6, cos, real)
    tl.store(prepared + box * _FIELDS + 7, sin, real)


@triton.jit
def load_box(prepared: tl.tensor, box: tl.tensor) -> Box:
    at = prepared + box * _FIELDS
    return Box(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
    )


@triton.jit
def load_points(points: tl.tensor, point: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return x, y and z. A masked point is NaN, and so in no box."""
    at = points + point * 3
    return (
        tl.load(at, mask, other=float("nan")),
        tl.load(at + 1, mask, other=float("nan")),
        tl.load(at + 2, mask, other=float("nan")),
    )


@triton.jit
def locate(x: tl.tensor, y: tl.tensor, z: tl.tensor, box: Box) -> tl.tuple:
    """Return whether a point is in a box, and its offsets from the centre along the length and the width."""
    east, north = x - box.x, y - box.y
    along, across = east * box.cos + north * box.sin, north * box.cos - east * box.sin
    within = (tl.abs(along) < box.dx * 0.5) & (tl.abs(across) < box.dy * 0.5)
    return within & (z >= box.bottom) & (z <= box.bottom + box.dz), along, across
