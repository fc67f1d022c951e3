"""Each op's form in standard ONNX operators. They follow the kernels of `reference`, for finite input."""

from mmops import ops  # noqa: F401 (defines the ops)
from mmops.onnx._lowering import LOWERINGS, REFUSALS
from mmops.onnx._lowerings import (  # noqa: F401
    attention,
    box_points,
    boxes3d,
    convolution,
    filters,
    grouping,
    neighbours,
    overlaps,
    pixels,
    polygons,
    pooling,
    sparse,
    suppression,
    voxels,
)

__all__ = ["LOWERINGS", "REFUSALS"]

_FOR_TRAINING = "it serves assignment and losses in training, and builds an outline corner by corner"
REFUSALS.update(
    convex_giou=_FOR_TRAINING,
    convex_iou=_FOR_TRAINING,
    oriented_box_intersection_2d=_FOR_TRAINING,
    flood_labels="it floods pixel by pixel from a queue, for callers that return Python lists",
    rounded_roi_pool="it returns where each maximum is, which MaxRoiPool does not tell; `roi_pool` exports",
    nms_match="its groups are Python lists of different lengths",
)
