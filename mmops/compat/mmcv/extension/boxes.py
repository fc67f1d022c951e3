"""Overlaps and suppression, of upright, rotated and 3D boxes."""

from __future__ import annotations

from torch import Tensor

from mmops import ops
from mmops.compat.mmcv.extension._buffers import fill

__all__ = [
    "bbox_overlaps",
    "box_iou_quadri",
    "box_iou_rotated",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms",
    "nms_rotated",
    "softnms",
]

_MODES = {0: "iou", 1: "iof"}
_METHODS = {0: "naive", 1: "linear", 2: "gaussian"}


def _fill_overlaps(ious: Tensor, overlaps: Tensor) -> None:
    fill("ious", ious, overlaps.flatten() if ious.dim() == 1 else overlaps)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    _fill_overlaps(ious, ops.bbox_overlaps(bboxes1, bboxes2, _MODES[mode], aligned, offset))


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    _fill_overlaps(ious, ops.box_iou_rotated(boxes1, boxes2, _MODES[mode_flag], aligned))


def box_iou_quadri(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    _fill_overlaps(ious, ops.box_iou_quadri(boxes1, boxes2, _MODES[mode_flag], aligned))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return ops.nms(boxes, scores, iou_threshold, offset)[1]


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    found, kept = ops.soft_nms(boxes, scores, iou_threshold, sigma, min_score, _METHODS[method], offset)
    fill("dets", dets, found)
    return kept


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    return ops.nms_rotated(dets[:, :5], scores, iou_threshold, labels if multi_label else None)[1]


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    fill("ans_overlap", ans_overlap, ops.boxes_overlap_bev(boxes_a, boxes_b))


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    """`boxes` come best first, and of equal scores the first wins."""
    _fill_kept(keep, num_out, ops.nms3d(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh))


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    _fill_kept(keep, num_out, ops.nms3d_normal(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh))


def _fill_kept(keep: Tensor, num_out: Tensor, kept: Tensor) -> None:
    fill("keep", keep, kept)
    num_out.fill_(len(kept))
