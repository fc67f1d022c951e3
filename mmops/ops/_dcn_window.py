"""The window of DCNv3 and DCNv4, and how it becomes one level of deformable attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mmops._versions import is_known
from mmops.ops import _exportable
from mmops.ops._checks import as_bool, as_float, as_int, as_pair, check_tensor

Size: TypeAlias = int | Sequence[int]


class AttentionInputs(NamedTuple):
    """The tensors of the op `multi_scale_deform_attn`. A group is a head, and an output pixel a query."""

    value: Tensor
    spatial_shapes: Tensor
    level_start_index: Tensor
    sampling_locations: Tensor
    attention_weights: Tensor


class Window(NamedTuple):
    """Pairs are (height, width)."""

    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    offset_scale: float
    remove_center: bool


def as_window(
    kernel_size: Size,
    stride: Size,
    padding: Size,
    dilation: Size,
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> Window:
    window = Window(
        as_pair("kernel_size", kernel_size, 1),
        as_pair("stride", stride, 1),
        as_pair("padding", padding, 0),
        as_pair("dilation", dilation, 1),
        as_int("groups", groups, 1),
        as_float("offset_scale", offset_scale),
        as_bool("remove_center", remove_center),
    )
    rows, columns = window.kernel_size
    if window.remove_center and (rows * columns % 2 == 0 or rows * columns == 1):
        raise ValueError(f"remove_center needs an odd kernel_size above 1, got {window.kernel_size}")
    return window


def count_points(window: Window) -> int:
    return window.kernel_size[0] * window.kernel_size[1] - int(window.remove_center)


def output_size(input: Tensor, window: Window) -> tuple[int, int]:
    """Check `input`, and return the height and width of the result."""
    check_tensor("input", input, ("N", "H", "W", "C"))
    if input.shape[3] % window.groups:
        raise ValueError(
            f"input must have a multiple of groups, {window.groups}, channels on its last axis, "
            f"got shape {tuple(input.shape)}"
        )
    height, width = _steps(input.shape[1], window, 0), _steps(input.shape[2], window, 1)
    if is_known(height < 1) or is_known(width < 1):
        raise ValueError(
            f"input of shape {tuple(input.shape)} is smaller than kernel_size {window.kernel_size} "
            f"with dilation {window.dilation} and padding {window.padding}"
        )
    return height, width


def _steps(side: int, window: Window, axis: int) -> int:
    extent = window.dilation[axis] * (window.kernel_size[axis] - 1) + 1
    return (side + 2 * window.padding[axis] - extent) // window.stride[axis] + 1


def dcnv3_as_attention(input: Tensor, offset: Tensor, mask: Tensor, window: Window) -> AttentionInputs:
    size, groups, points = output_size(input, window), window.groups, count_points(window)
    check_tensor("offset", offset, (input.shape[0], *size, groups * points * 2), beside=input)
    check_tensor("mask", mask, (input.shape[0], *size, groups * points), beside=input)
    offset, mask = offset.unflatten(3, (groups, 2 * points)), mask.unflatten(3, (groups, points))
    return _as_attention(input, offset, mask, window)


def dcnv4_as_attention(input: Tensor, offset_mask: Tensor, window: Window, softmax: bool) -> AttentionInputs:
    size, groups, points = output_size(input, window), window.groups, count_points(window)
    check_tensor("offset_mask", offset_mask, (input.shape[0], *size, "entries"), beside=input)
    if offset_mask.shape[3] < groups * points * 3:
        raise ValueError(
            f"offset_mask must have at least groups * points * 3 = {groups * points * 3} entries on its "
            f"last axis, got shape {tuple(offset_mask.shape)}"
        )
    by_group = offset_mask[..., : groups * points * 3].unflatten(3, (groups, points * 3))
    offset, mask = by_group.split([2 * points, points], dim=4)
    if as_bool("softmax", softmax):
        mask = mask.softmax(4, dtype=torch.promote_types(mask.dtype, torch.float32))
    return _as_attention(input, offset, mask, window)


def _as_attention(input: Tensor, offset: Tensor, mask: Tensor, window: Window) -> AttentionInputs:
    """`offset` is `(N, H, W, groups, 2 * points)`, and `mask` has half as many on its last axis."""
    points = count_points(window)
    # Half precision can't tell the pixels of a large map apart.
    precise = torch.promote_types(torch.promote_types(input.dtype, offset.dtype), torch.float32)
    height, width = (input.new_full((1,), side, dtype=torch.int64) for side in input.shape[1:3])
    sides = torch.cat([width, height] * points).to(precise)
    anchors = _pixel_centres(offset.shape[1], offset.shape[2], window, sides)
    locations = _exportable.addcdiv(anchors[:, :, None], offset, sides, value=window.offset_scale)
    return AttentionInputs(
        input.flatten(1, 2).unflatten(2, (window.groups, input.shape[3] // window.groups)),
        torch.stack([height, width], dim=1),
        torch.zeros_like(height),
        locations.flatten(1, 2).unflatten(3, (1, points, 2)),
        mask.flatten(1, 2).unsqueeze(3),
    )


def _pixel_centres(height: int, width: int, window: Window, sides: Tensor) -> Tensor:
    """Return `(height, width, 2 * points)`: x and y in 0..1 of each point without its offset."""
    y, x = _along(height, window, 0, sides), _along(width, window, 1, sides)
    # The points run down each column of the window in turn.
    pairs = torch.broadcast_tensors(x[None, :, :, None], y[:, None, None, :])
    centres = torch.stack(pairs, dim=4).flatten(2)
    if window.remove_center:
        middle = count_points(window)
        centres = torch.cat([centres[..., :middle], centres[..., middle + 2 :]], dim=2)
    return centres


def _along(steps: int, window: Window, axis: int, sides: Tensor) -> Tensor:
    """Return `(steps, kernel_size)` coordinates on one axis."""
    size, dilation = window.kernel_size[axis], window.dilation[axis]
    reach = dilation * (size - 1) // 2
    first = reach - window.padding[axis] + 0.5 - reach * window.offset_scale
    starts = torch.arange(steps, dtype=sides.dtype, device=sides.device) * window.stride[axis] + first
    taps = torch.arange(size, dtype=sides.dtype, device=sides.device)
    centres = torch.add(starts[:, None], taps, alpha=dilation * window.offset_scale) / sides[1 - axis]
    # A new layer's offsets are 0, so its points lie on pixels, where rounding would pick the slope that they
    # get. One ulp on, it is the original's: toward the next pixel, or a few ulps into the padding, none.
    ulp = 0.7 * torch.finfo(sides.dtype).eps  # Times any number, it rounds to one ulp of that number.
    return torch.add(centres, torch.where(centres < 0, 8 * centres, centres), alpha=ulp)
