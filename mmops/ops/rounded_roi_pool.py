"""RoI max pooling of whole pixels, as in Caffe's Fast R-CNN and in torchvision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops._versions import is_known
from mmops.ops import _rois

__all__ = ["rounded_roi_pool"]

# Kernels keep a pixel's number beside its value, as a float32.
_MAX_PIXELS = 1 << 24


def _check(input: Tensor, rois: Tensor, *_: Any) -> None:
    _rois.check_map_and_rois(input, rois)
    if is_known(input.shape[2] * input.shape[3] > _MAX_PIXELS):
        raise ValueError(f"input must have at most {_MAX_PIXELS} pixels a map, got {tuple(input.shape[2:])}")


def _options(output_size: Any, spatial_scale: Any) -> tuple[tuple[int, int], float]:
    return _rois.as_output_size(output_size), _rois.as_spatial_scale(spatial_scale)


def _nothing_pooled(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = _rois.pooled_shape(input, *args)
    return input.new_zeros(shape), input.new_full(shape, -1, dtype=torch.int32)


_op = TensorOp(
    "rounded_roi_pool",
    tensors=[feature("input", "NCHW", grad=True, saved=False), coordinate("rois", "??")],
    options="int[] output_size, float spatial_scale",
    output=(Output("NCHW", like="input"), Output("NCHW", like=torch.int32, saved=True)),
    shape=lambda *args: (_rois.pooled_shape(*args),) * 2,
    check=_check,
    check_options=_options,
    check_values=_rois.check_batch_indices,
    empty=_nothing_pooled,
)


@_op.function
def rounded_roi_pool(
    input: Tensor, rois: Tensor, output_size: _rois.OutputSize, spatial_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Take the largest pixel in each bin of each region of interest, by torchvision's rule.

    The scaled corners are rounded, halves away from zero, and an RoI is at least one pixel. An empty bin is
    0, a NaN pixel is passed over, and of equal pixels the first wins. For mmcv's rule, see `roi_pool`.

    Args:
        input: Feature maps, `(N, C, H, W)`, of at most 2**24 pixels each.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. They get no gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.

    Returns:
        The maxima, `(K, C, h, w)`, and where each is: `y * W + x` as int32, or -1 for none.
    """
    return _op(input, rois, *_options(output_size, spatial_scale))
