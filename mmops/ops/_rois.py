"""What the ops that pool regions of interest share: limits, checks and the shape rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops._core.op import Output
from mmops.ops._checks import as_float, as_int, as_pair, check_tensor, with_older_names

MAX_OUTPUT_SIZE = 1024
MAX_SAMPLING_RATIO = 128

POOLED = Output("NCHW", like="input", keeps_format=True)
OutputSize = int | Sequence[int]

takes_older_names = with_older_names(out_size="output_size", sample_num="sampling_ratio")


def check_map_and_rois(input: Tensor, rois: Tensor, *_: Any, columns: int = 5) -> None:
    check_tensor("input", input, ("N", "C", "H", "W"))
    check_tensor("rois", rois, ("K", columns), beside=input)


def as_output_size(output_size: Any) -> tuple[int, int]:
    return as_pair("output_size", output_size, 1, MAX_OUTPUT_SIZE)


def as_spatial_scale(spatial_scale: Any) -> float:
    return as_float("spatial_scale", spatial_scale, 0.0)


def as_sampling_ratio(sampling_ratio: Any) -> int:
    # torchvision's -1 also means adaptive, and mmcv takes it.
    return max(as_int("sampling_ratio", sampling_ratio, high=MAX_SAMPLING_RATIO), 0)


def pooled_shape(input: Tensor, rois: Tensor, output_size: Sequence[int], *_: Any) -> tuple[int, ...]:
    return (rois.shape[0], input.shape[1], output_size[0], output_size[1])


def check_batch_indices(input: Tensor, rois: Tensor, *_: Any, name: str = "rois") -> None:
    images = input.shape[0]
    if rois.shape[0] <= 8:  # Below this, a list is quicker than a reduction.
        indices = [row[0] for row in rois.tolist()]
    else:
        indices = [bound.item() for bound in rois[:, 0].aminmax()]
    for batch_index in indices:
        if not 0 <= batch_index < images:
            row, value = next((r, v) for r, v in enumerate(rois[:, 0].tolist()) if not 0 <= v < images)
            raise ValueError(
                f"{name} row {row} has batch index {value:g}, but input has {images} images: "
                f"it must be at least 0 and below {images}"
            )
