# mypy: disable-error-code="misc, assignment"
"""What `torch.jit.script` compiles in place of the functions that torchvision has too.

Each twin hands its arguments to the operator, which checks them. An eager call never comes here.
This is TorchScript, not Python: `isinstance` takes generic types, and annotations must be evaluated.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Function
from mmops.ops.bbox import bbox_overlaps
from mmops.ops.box_iou_rotated import box_iou_rotated
from mmops.ops.deform_conv import deform_conv2d
from mmops.ops.focal_loss import sigmoid_focal_loss
from mmops.ops.modulated_deform_conv import modulated_deform_conv2d, read_flat
from mmops.ops.nms import batched_nms, nms
from mmops.ops.pyramid_roi_align import as_rois, inferred_scales, pyramid_roi_align
from mmops.ops.roi_align import roi_align
from mmops.ops.roi_pool import roi_pool

Size = int | tuple[int, int] | list[int]


def _twin_of(function: Callable[..., Any]) -> Callable[[Function], Function]:
    def attach(twin: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: twin
        return twin

    return attach


def _pair(size: Size) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    if isinstance(size, list):
        return size
    return [size[0], size[1]]


@_twin_of(nms)
def _nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0.0,
    max_num: int = -1,
) -> tuple[Tensor, Tensor]:
    kept = torch.ops.mmops.nms(boxes, scores, iou_threshold, offset, score_threshold, max_num)
    return _detections(boxes, scores, kept), kept


@_twin_of(batched_nms)
def _batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: dict[str, float] | dict[str, str | float] | dict[str, str | float | int] | dict[str, Any] | None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    if nms_cfg is None:
        order = scores.sort(descending=True, stable=True)[1]
        return _detections(boxes, scores, order), order
    options = {
        "offset": 0.0,
        "score_threshold": 0.0,
        "max_num": -1.0,
        "class_agnostic": float(class_agnostic),
    }
    for key, value in _entries(nms_cfg):
        if key == "type":
            if not isinstance(value, str) or value.lower() != "nms":
                raise ValueError(f"in TorchScript, nms_cfg['type'] must be 'nms', got {value}")
        elif key in options or key in ["iou_threshold", "iou_thr", "split_thr"]:
            options["iou_threshold" if key == "iou_thr" else key] = _as_float(key, value)
        else:
            raise ValueError(f"nms_cfg of type 'nms' has no option {key}")
    if "iou_threshold" not in options:
        raise ValueError("nms_cfg of type 'nms' must have iou_threshold")
    rest = (
        options["iou_threshold"],
        int(options["offset"]),
        options["score_threshold"],
        int(options["max_num"]),
    )
    if options["class_agnostic"]:
        return _nms(boxes, scores, *rest)
    kept = torch.ops.mmops.batched_nms(boxes, scores, idxs.long(), *rest)
    return _detections(boxes, scores, kept), kept


def _entries(config: Any) -> list[tuple[str, Any]]:
    """TorchScript types a dict by the values that it holds, and converts none of those types to another."""
    entries: list[tuple[str, Any]] = []
    if isinstance(config, dict[str, float]):  # noqa: SIM114 (each branch is compiled for its own type)
        for key in config:
            entries.append((key, config[key]))
    elif isinstance(config, dict[str, str | float]):  # noqa: SIM114
        for key in config:
            entries.append((key, config[key]))
    elif isinstance(config, dict[str, str | float | int]):
        for key in config:
            entries.append((key, config[key]))
    elif isinstance(config, dict[str, Any]):
        entries = config.items()
    return entries


def _as_float(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        return float(value)
    if isinstance(value, bool):
        return float(value)
    raise TypeError(f"{name} must be a number, got {value}")


def _detections(boxes: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
    return torch.cat([boxes[kept], scores[kept].unsqueeze(1)], dim=1)


@_twin_of(bbox_overlaps)
def _bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, offset: int = 0
) -> Tensor:
    first, second = _as_boxes(bboxes1, 4), _as_boxes(bboxes2, 4)
    return torch.ops.mmops.bbox_overlaps(first, second, mode.lower(), aligned, offset)


@_twin_of(box_iou_rotated)
def _box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    first, second = _without_score(bboxes1), _without_score(bboxes2)
    return torch.ops.mmops.box_iou_rotated(first, second, mode.lower(), aligned, clockwise)


def _as_boxes(boxes: Tensor, columns: int) -> Tensor:
    return boxes.view(0, columns) if boxes.shape == [0] else boxes


def _without_score(boxes: Tensor) -> Tensor:
    return boxes[:, :5] if boxes.shape[1:] == [6] else boxes


@_twin_of(roi_align)
def _roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    return torch.ops.mmops.roi_align(
        input, rois, _pair(output_size), spatial_scale, max(sampling_ratio, 0), pool_mode.lower(), aligned
    )


@_twin_of(roi_pool)
def _roi_pool(input: Tensor, rois: Tensor, output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    return torch.ops.mmops.roi_pool(input, rois, _pair(output_size), spatial_scale)


@_twin_of(pyramid_roi_align)
def _pyramid_roi_align(
    inputs: list[Tensor],
    rois: Tensor,
    output_size: Size,
    spatial_scales: list[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    offset: Tensor | None = None,
    gamma: float = 0.1,
    min_sizes: list[float] | None = None,
) -> Tensor:
    if len(inputs) < 1 or len(inputs) > 6:
        raise ValueError(f"inputs must have 1 to 6 levels, got {len(inputs)}")
    rest: list[Tensor | None] = [None, None, None, None, None]
    for at, level in enumerate(inputs[1:]):
        rest[at] = level
    if min_sizes is None:
        min_sizes = [14 / scale if scale else math.inf for scale in spatial_scales[1:]]
    levels = inputs[0], rest[0], rest[1], rest[2], rest[3], rest[4]
    options = _pair(output_size), spatial_scales, max(sampling_ratio, 0), aligned, gamma, min_sizes
    return torch.ops.mmops.pyramid_roi_align(*levels, rois, offset, *options)


@_twin_of(inferred_scales)
def _inferred_scales(levels: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
    tallest = max([shape[0] for shape in image_shapes])
    return [2.0 ** round(math.log(level.size(2) / tallest, 2)) for level in levels]


@_twin_of(as_rois)
def _as_rois(boxes: list[Tensor]) -> Tensor:
    return torch.cat([torch.constant_pad_nd(each, [1, 0], image) for image, each in enumerate(boxes)])


@_twin_of(deform_conv2d)
def _deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    if bias:
        raise ValueError("bias must be False: only the modulated convolution has a bias")
    return torch.ops.mmops.deform_conv2d(
        input, offset, weight, _pair(stride), _pair(padding), _pair(dilation), groups, deform_groups
    )


@_twin_of(modulated_deform_conv2d)
def _modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    steps, pads, gaps = _pair(stride), _pair(padding), _pair(dilation)
    if input.dim() == 4 and weight.dim() == 4 and min(steps) > 0:
        spare = [input.size(2 + at) + 2 * pads[at] - gaps[at] * (weight.size(2 + at) - 1) for at in [0, 1]]
        height, width = (spare[0] - 1) // steps[0] + 1, (spare[1] - 1) // steps[1] + 1
        if height > 0 and width > 0:
            offset, mask = read_flat(offset, height, width), read_flat(mask, height, width)
    return torch.ops.mmops.modulated_deform_conv2d(
        input, offset, mask, weight, bias, steps, pads, gaps, groups, deform_groups
    )


@_twin_of(sigmoid_focal_loss)
def _sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    return torch.ops.mmops.sigmoid_focal_loss(input, target, weight, gamma, alpha, reduction.lower())
