"""The feature refinement of R3Det (Yang et al., 2021)."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois
from mmops.ops._checks import as_int, check_tensor

__all__ = ["rotated_feature_align"]


def _check(features: Tensor, best_rbboxes: Tensor, *_: Any) -> None:
    check_tensor("features", features, ("N", "C", "H", "W"))
    images, _channels, height, width = features.shape
    check_tensor("best_rbboxes", best_rbboxes, (images, height, width, 5), beside=features)


def _options(spatial_scale: Any, points: Any) -> tuple[float, int]:
    if (count := as_int("points", points)) not in (1, 5):
        raise ValueError(f"points must be 1 or 5, got {count}")
    return _rois.as_spatial_scale(spatial_scale), count


_op = TensorOp(
    "rotated_feature_align",
    tensors=[feature("features", "NCHW", grad=True, saved=False), coordinate("best_rbboxes", "????")],
    options="float spatial_scale, int points",
    output=Output("NCHW", like="features", keeps_format=True),
    shape=lambda features, *_: features.shape,
    check=_check,
    check_options=_options,
)


@_op.function
def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Add to each pixel the bilinear samples at the centre, and maybe the corners, of its own rotated box.

    Args:
        features: `(N, C, H, W)`.
        best_rbboxes: A box for each pixel, as **y, x**, w, h, radians: `(N, H, W, 5)`, `(N, H * W, 5)` or
            `(N * H * W, 5)`. They get no gradient.
        spatial_scale: Takes box coordinates to the map's. There is no shift by half a pixel.
        points: 1 for the centre alone, or 5 for the corners too.

    Returns:
        A tensor of the shape, dtype and memory format of `features`.
    """
    if isinstance(best_rbboxes, Tensor) and best_rbboxes.dim() in (2, 3):
        check_tensor("features", features, ("N", "C", "H", "W"))
        pixels = (features.shape[0], *features.shape[2:])
        kept = best_rbboxes.dim() - 2
        check_tensor("best_rbboxes", best_rbboxes, (*pixels[:kept], math.prod(pixels[kept:]), 5))
        best_rbboxes = best_rbboxes.reshape(*pixels, 5)
    return _op(features, best_rbboxes, *_options(spatial_scale, points))
