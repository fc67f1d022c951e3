"""Pooling that averages. Its backward needs only the shape of the input, which `grad_input` has."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops import ops
from mmops.compat.mmcv.extension._buffers import add_gradients, fill

__all__ = [
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
]


def _average(pool_mode: int) -> str:
    if pool_mode != 1:
        raise NotImplementedError(
            f"mmcv._ext has RoIAlign only with pool_mode 1, the average, got {pool_mode}: mmops keeps no "
            "places of maxima. Call mmcv.ops.roi_align with pool_mode='max'."
        )
    return "avg"


@torch.no_grad()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    options = (aligned_height, aligned_width), spatial_scale, sampling_ratio, _average(pool_mode), aligned
    fill("output", output, ops.roi_align(input, rois, *options))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    options = (
        (aligned_height, aligned_width),
        spatial_scale,
        max(sampling_ratio, 0),
        _average(pool_mode),
        aligned,
    )
    add_gradients("roi_align", grad_output, (grad_input, rois, *options), [grad_input])


@torch.no_grad()
def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned, clockwise
    fill("output", output, ops.roi_align_rotated(input, rois, *options))


def roi_align_rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    options = (pooled_height, pooled_width), spatial_scale, max(sampling_ratio, 0), aligned, clockwise
    add_gradients("roi_align_rotated", grad_output, (grad_input, rois, *options), [grad_input])


@torch.no_grad()
def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma
    fill("output", output, ops.deform_roi_pool(input, rois, offset, *options))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    options = (pooled_height, pooled_width), spatial_scale, max(sampling_ratio, 0), gamma
    args = input, rois, offset if offset.numel() else None, *options
    add_gradients("deform_roi_pool", grad_output, args, [grad_input, grad_offset])
