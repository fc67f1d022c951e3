"""Non-maximum suppression of axis-aligned boxes, alone or class by class."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, index
from mmops._core.registry import Kernel
from mmops._core.torch_op import TensorOp
from mmops.ops import _boxes
from mmops.ops._checks import (
    as_bool,
    as_choice,
    as_float,
    as_int,
    check_tensor,
    rename_older,
    with_older_names,
)
from mmops.ops._own_nms import suppress_with

__all__ = ["batched_nms", "nms"]

_OPTIONS = "float iou_threshold, int offset, float score_threshold, int max_num"
_KEPT = Output("?", like=torch.int64)


def _class_by_class(kernel: Kernel) -> Kernel:
    """Make a `batched_nms` kernel from an `nms` kernel, so that a backend need write only that."""

    def run(boxes: Tensor, scores: Tensor, idxs: Tensor, *options: Any) -> Tensor:
        classes = [(idxs == label).nonzero().squeeze(1) for label in idxs.unique()]
        kept = (
            torch.cat([rows[kernel(boxes[rows], scores[rows], *options)] for rows in classes]).sort().values
        )
        kept = kept[scores[kept].argsort(descending=True, stable=True)]
        max_num = options[-1]
        return kept[:max_num] if max_num > 0 else kept

    def unsupported(boxes: Tensor, scores: Tensor, idxs: Tensor, *options: Any) -> str | None:
        return kernel.unsupported(boxes, scores, *options) if kernel.unsupported else None

    return dataclasses.replace(kernel, function=run, unsupported=unsupported, fused_function=None)


def _options(
    iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> tuple[float, int, float, int]:
    return (
        _boxes.as_iou_threshold(iou_threshold),
        _boxes.as_box_offset(offset),
        as_float("score_threshold", score_threshold),
        as_int("max_num", max_num),
    )


_nms = TensorOp(
    "nms",
    tensors=[coordinate("boxes", "??"), coordinate("scores", "?")],
    options=_OPTIONS,
    output=_KEPT,
    shape=lambda *_: (None,),
    check=lambda boxes, scores, *_: _boxes.check_boxes_and_scores(boxes, scores),
    check_options=_options,
    waits_for_host=True,
)
_batched_nms = TensorOp(
    "batched_nms",
    family="nms",
    tensors=[coordinate("boxes", "??"), coordinate("scores", "?"), index("idxs", "?")],
    options=_OPTIONS,
    output=_KEPT,
    shape=lambda *_: (None,),
    check=_boxes.check_labelled_boxes,
    check_options=_options,
    waits_for_host=True,
    derived_from=("nms", _class_by_class),
)


def _detect(op: TensorOp, boxes: Tensor, scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Gathering the kept boxes in torch takes longer than a small suppression, so a kernel may do both."""
    result = op(boxes, scores, *rest, may_fuse=True)
    return result if isinstance(result, tuple) else (_boxes.detections(boxes, scores, result), result)


@_nms.function
@with_older_names(iou_thr="iou_threshold")
def nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> tuple[Any, Any]:
    """Keep each box that no kept box with a higher score overlaps by more than `iou_threshold`.

    Of equal scores the lower index goes first. A box with a NaN or infinite corner overlaps nothing.

    Args:
        boxes: `(N, 4)`: x1, y1, x2, y2. A tensor or a NumPy array.
        scores: `(N,)`.
        iou_threshold: Suppress where the IoU is greater than this.
        offset: 0 or 1, added to each width and height.
        score_threshold: If positive, first drop the boxes whose score is not greater.
        max_num: If positive, keep at most so many.

    Returns:
        The kept boxes with their scores appended, `(M, 5)`, by falling score, and their int64 indices.
        Both are NumPy arrays if `boxes` is one.
    """
    as_numpy = isinstance(boxes, np.ndarray)
    boxes, scores = _boxes.from_numpy(boxes), _boxes.from_numpy(scores)
    dets, kept = _detect(_nms, boxes, scores, *_options(iou_threshold, offset, score_threshold, max_num))
    return (dets.numpy(force=True), kept.numpy()) if as_numpy else (dets, kept)


# Takes boxes, scores, int64 labels or None, max_num, and the type's own options; returns as `nms` does.
ClassWise = Callable[..., tuple[Tensor, Tensor]]
_TYPES: dict[str, ClassWise] = {}
_KEYS: dict[str, tuple[list[str], list[str]]] = {}


def nms_type(name: str) -> Callable[[ClassWise], ClassWise]:
    """Register how `batched_nms` runs the suppression that `nms_cfg["type"]` calls `name`."""

    def register(function: ClassWise) -> ClassWise:
        options = list(inspect.signature(function).parameters.values())[4:]
        required = [each.name for each in options if each.default is each.empty]
        _KEYS[name] = required, [each.name for each in options if each.name not in required]
        return _TYPES.setdefault(name, function)

    return register


def _check_keys(kind: str, options: Mapping[str, Any]) -> None:
    required, optional = _KEYS[kind]
    unknown = [key for key in options if key not in required and key not in optional]
    if unknown or any(key not in options for key in required):
        must = f"must have {', '.join(required)}, and " if required else ""
        raise ValueError(
            f"nms_cfg of type {kind!r} {must}may have {', '.join(optional) or 'no other option'}, "
            f"got {', '.join(unknown or options) or 'none'}"
        )


@nms_type("nms")
def _hard(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_num: int,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
) -> tuple[Tensor, Tensor]:
    normalised = _options(iou_threshold, offset, score_threshold, max_num)
    if labels is None:
        return _detect(_nms, boxes, scores, *normalised)
    return _detect(_batched_nms, boxes, scores, labels, *normalised)


@_batched_nms.function
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Suppress boxes within each class. Boxes of different classes never suppress each other.

    Args:
        boxes: `(N, 4)`; or what the type of suppression takes, such as `(N, 5)` for rotated boxes.
        scores: `(N,)`.
        idxs: `(N,)`, the class of each box. Any whole numbers.
        nms_cfg: None only sorts by score. `type` names the suppression ("nms" by default), `max_num`
            limits the result, `class_agnostic` overrides the argument, and `split_thr` is accepted and
            has no effect. Other keys are options of the suppression. It is not changed.
            `type` may also be a function of your own that takes and returns what `nms` does. It gets all
            boxes at once, each class moved clear of the others, or from `split_thr` boxes on, class by class.
        class_agnostic: Treat all boxes as one class.

    Returns:
        The kept boxes with their scores appended, by falling score, and their int64 indices.
    """
    check_tensor("boxes", boxes, ("N", "columns"))
    check_tensor("scores", scores, (boxes.shape[0],), beside=boxes)
    if nms_cfg is None:
        order = scores.argsort(descending=True, stable=True)
        return _boxes.detections(boxes, scores, order), order
    if not isinstance(nms_cfg, Mapping):
        raise TypeError(f"nms_cfg must be a dict or None, got {type(nms_cfg).__name__}")
    options = dict(nms_cfg)
    kind = options.pop("type", "nms")
    agnostic = as_bool("class_agnostic", options.pop("class_agnostic", class_agnostic))
    labels = None if agnostic else _boxes.as_labels("idxs", idxs, boxes)
    if callable(kind) and kind is not getattr(sys.modules[__package__], getattr(kind, "__name__", ""), None):
        return suppress_with(kind, boxes, scores, labels, options)
    options = rename_older(options, iou_thr="iou_threshold")
    options.pop("split_thr", None)
    kind = as_choice("nms_cfg['type']", getattr(kind, "__name__", kind), list(_TYPES))
    kind = "nms_rotated" if kind == "nms" and boxes.shape[1] == 5 else kind
    max_num = as_int("max_num", options.pop("max_num", -1))
    _check_keys(kind, options)
    return _TYPES[kind](boxes, scores, labels, max_num, **options)


def __getattr__(name: str) -> Any:
    """Serve the other suppressions, which mmcv keeps in this submodule too."""
    if name in ("soft_nms", "nms_match", "nms_rotated", "nms_quadri"):
        return getattr(sys.modules[__package__], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
