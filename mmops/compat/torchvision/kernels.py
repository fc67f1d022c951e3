"""torchvision's CPU kernels, made of mmops's ops. Each has the arguments of its namesake there.

A kernel returns None to leave a call with torchvision: one that is small, in a half type, past a limit of
mmops, or wrong, so that the error is torchvision's too. Results are contiguous, as compiled graphs expect.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Args
from mmops._core.registry import get_backend, get_op
from mmops._core.select import pin
from mmops._core.torch_op import TensorOp

# Below these, torchvision was as quick on two cores.
FEWEST = {
    "boxes": 170,
    "pairs": 1_500,
    "convolved samples": 10_000,
    "pooled values": 25_000,
    "spread gradients": 4_000,
    "routed gradients": 50_000,
    # mmops also transposes the maps, in vectors of 16 channels, which the pooled values must pay for.
    "values for each element of the maps": 1 / 32,
}


def _op_for(name: str, args: Args) -> TensorOp | None:
    """Return the op if its tuned kernel can take these arguments: all float32, or all float64."""
    op = get_op(name)
    assert isinstance(op, TensorOp) and op.check is not None and op.check_options is not None
    try:
        op.check_options(*args[len(op.tensors) :])
        op.check(*args)
    except (TypeError, ValueError):
        return None
    dtypes = {each.dtype for spec, each in zip(op.tensors, args, strict=False) if spec.role != "index"}
    is_wide = dtypes in ({torch.float32}, {torch.float64})
    has_kernels = pin.name in (None, "cpu") and get_backend("cpu").why_unavailable() is None
    return op if is_wide and has_kernels else None


def _forward(name: str, *args: Any) -> Any:
    op = _op_for(name, args)
    return None if op is None else op(*args)


def _gradients(name: str, grad: Tensor, args: Args, saved: Sequence[Tensor] = ()) -> list[Tensor] | None:
    op = _op_for(name, args)
    if op is None or grad.dtype != args[0].dtype:
        return None
    backward = getattr(torch.ops.mmops, f"{name}_backward")
    grads = backward(grad, *args, *saved, [True] * len(op.differentiable), "cpu")
    return [each.contiguous() for each in grads]


def _nms_options(boxes: Tensor, iou_threshold: float) -> tuple[float, int, float, int]:
    """torchvision compares a float32 IoU with a float64 threshold, which is to round the threshold down."""
    if boxes.dtype == torch.float32 and 0 < iou_threshold < 1:
        nearest = np.float32(iou_threshold)
        is_above = float(nearest) > iou_threshold
        iou_threshold = float(np.nextafter(nearest, np.float32(0)) if is_above else nearest)
    return iou_threshold, 0, 0.0, -1


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor | None:
    if scores.numel() < FEWEST["boxes"]:
        return None
    return _forward("nms", dets, scores, *_nms_options(dets, iou_threshold))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor | None:
    if not boxes.is_cpu or idxs.is_floating_point() or not isinstance(iou_threshold, float | int):
        return None
    kept = _forward("batched_nms", boxes, scores, idxs.long(), *_nms_options(boxes, float(iou_threshold)))
    if kept is None or scores[kept].diff().lt(0).all():
        return kept
    # torchvision leaves equal scores to a sort that is not stable, so that sort must see the same input.
    kept = kept.sort().values
    return kept[scores[kept].sort(descending=True).indices]


def _in_radians(boxes: Tensor) -> Tensor:
    """A box that is not finite overlaps nothing in torchvision, and so becomes one of no size."""
    converted = boxes * boxes.new_tensor([1, 1, 1, 1, math.pi / 180])
    return converted.where(converted.isfinite().all(1, keepdim=True), 0)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor | None:
    options = "iou", False, False  # A positive angle turns counter-clockwise.
    if boxes1.numel() * boxes2.numel() < 25 * FEWEST["pairs"]:
        return None
    op = _op_for("box_iou_rotated", (boxes1, boxes2, *options))
    return None if op is None else op(_in_radians(boxes1), _in_radians(boxes2), *options).float()


def _pools_little(kind: str, maps: Sequence[int], rois: Tensor, bins: int) -> bool:
    if len(maps) != 4:
        return True
    images, channels, height, width = maps
    for_maps = images * height * width * max(channels, 16) * FEWEST["values for each element of the maps"]
    return rois.numel() // 5 * channels * bins < FEWEST[kind] + for_maps


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor | None:
    if _pools_little("pooled values", input.shape, rois, pooled_height * pooled_width):
        return None
    options = [pooled_height, pooled_width], spatial_scale, max(sampling_ratio, 0), "avg", aligned
    pooled = _forward("roi_align", input, rois, *options)
    return None if pooled is None else pooled.contiguous()


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor | None:
    shape = batch_size, channels, height, width
    if _pools_little("spread gradients", shape, rois, pooled_height * pooled_width):
        return None
    options = [pooled_height, pooled_width], spatial_scale, max(sampling_ratio, 0), "avg", aligned
    grads = _gradients("roi_align", grad, (grad.new_empty(shape), rois, *options))
    return None if grads is None else grads[0]


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor] | None:
    if _pools_little("pooled values", input.shape, rois, pooled_height * pooled_width):
        return None
    return _forward("rounded_roi_pool", input, rois, [pooled_height, pooled_width], spatial_scale)


def roi_pool_backward(
    grad: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor | None:
    shape = batch_size, channels, height, width
    if _pools_little("routed gradients", shape, rois, pooled_height * pooled_width):
        return None
    args = grad.new_empty(shape), rois, [pooled_height, pooled_width], spatial_scale
    grads = _gradients("rounded_roi_pool", grad, args, [argmax])
    return None if grads is None else grads[0]


def _convolution(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor, *options: int
) -> Args | None:
    """Return the arguments of `modulated_deform_conv2d`, unless the call is small."""
    if (
        input.dim() != 4
        or offset.dim() != 4
        or offset.numel() * input.shape[1] < 2 * FEWEST["convolved samples"]
    ):
        return None
    mask = torch.ones_like(offset[:, ::2]) if mask is None else mask
    return input, offset, mask, weight, bias, options[0:2], options[2:4], options[4:6], *options[6:]


def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor | None:
    options = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups
    args = _convolution(input, weight, offset, mask if use_mask else None, bias, *options)
    if args is None:
        return None
    with torch.autocast("cpu", enabled=False):  # It would lower mmops's op, but not torchvision's.
        convolved = _forward("modulated_deform_conv2d", *args)
    return None if convolved is None else convolved.contiguous()


def deform_conv2d_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> tuple[Tensor, ...] | None:
    options = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups
    args = _convolution(input, weight, offset, mask if use_mask else None, bias, *options)
    if args is None or _op_for("modulated_deform_conv2d", args) is None:
        return None
    args = input, _just_inside(offset, weight, *args[5:8]), *args[2:]
    if (grads := _gradients("modulated_deform_conv2d", grad, args)) is None:
        return None
    grad_input, grad_offset, grad_mask, grad_weight, grad_bias = grads
    return grad_input, grad_weight, grad_offset, grad_mask if use_mask else torch.zeros_like(mask), grad_bias


def _just_inside(
    offset: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """Move the samples that lie at exactly -1 by one rounding towards the map.

    There torchvision takes the offset's derivative from the inside, and mmops, like mmcv, from the outside.
    Offsets that start at zero put a row and a column of a padded layer there.
    """
    rows, columns = (
        torch.arange(weight.shape[2 + axis])[:, None] * dilation[axis]
        + (torch.arange(offset.shape[2 + axis]) * stride[axis] - padding[axis])
        for axis in (0, 1)
    )
    taps = torch.stack(torch.broadcast_tensors(rows[:, None, :, None], columns[:, None]), dim=2).flatten(0, 2)
    by_group = offset.unflatten(1, (-1, len(taps)))
    moved = by_group + torch.finfo(offset.dtype).eps * by_group.abs().clamp(min=1)
    return moved.where(by_group + taps.to(offset) == -1, by_group).flatten(1, 2)


BY_OP: dict[str, Callable[..., Any]] = {
    "nms": nms,
    "box_iou_rotated": box_iou_rotated,
    "roi_align": roi_align,
    "_roi_align_backward": roi_align_backward,
    "roi_pool": roi_pool,
    "_roi_pool_backward": roi_pool_backward,
    "deform_conv2d": deform_conv2d,
    "_deform_conv2d_backward": deform_conv2d_backward,
}
