"""RoIAlign over all levels of a feature pyramid (Lin et al., Feature Pyramid Networks, 2017)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops._versions import is_known
from mmops.layout._functions import takes_layouts
from mmops.ops import _rois
from mmops.ops._checks import as_bool, as_float, as_int, check_tensor

__all__ = ["MultiScaleRoIAlign", "pyramid_roi_align"]

# An op has a fixed number of tensors, so the levels after the first are optional ones.
MAX_LEVELS = 6
# The paper gives an RoI of 224 pixels to the level of stride 16, where it is so many pixels wide.
_SMALLEST_ON_A_LEVEL = 14


def _as_list(name: str, values: Any, members: str) -> list[Any]:
    if isinstance(values, (np.ndarray, Tensor)) and members == "numbers":
        values = values.tolist()
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list of {members}, got {type(values).__name__}")
    return list(values)


def _options(
    output_size: Any, spatial_scales: Any, sampling_ratio: Any, aligned: Any, gamma: Any, min_sizes: Any
) -> tuple[tuple[int, int], list[float], int, bool, float, list[float]]:
    scales = [
        as_float("spatial_scales", each, 0.0)
        for each in _as_list("spatial_scales", spatial_scales, "numbers")
    ]
    if min_sizes is None:
        min_sizes = [_SMALLEST_ON_A_LEVEL / scale if scale else math.inf for scale in scales[1:]]
    sizes = [
        math.inf if each == math.inf else as_float("min_sizes", each, 0.0)
        for each in _as_list("min_sizes", min_sizes, "numbers")
    ]
    if len(sizes) != len(scales[1:]):
        raise ValueError(f"min_sizes must have one number fewer than spatial_scales, got {sizes}")
    if any(smaller > larger for smaller, larger in itertools.pairwise(sizes)):
        raise ValueError(f"the levels must go from fine to coarse, so that min_sizes ascend, got {sizes}")
    return (
        _rois.as_output_size(output_size),
        scales,
        _rois.as_sampling_ratio(sampling_ratio),
        as_bool("aligned", aligned),
        as_float("gamma", gamma),
        sizes,
    )


def _check(*args: Any) -> None:
    levels, (rois, offset, output_size, scales) = args[:MAX_LEVELS], args[MAX_LEVELS : MAX_LEVELS + 4]
    finest, count = levels[0], len([each for each in levels if each is not None])
    check_tensor("inputs[0]", finest, ("N", "C", "H", "W"))
    for number, level in enumerate(levels[:count]):
        check_tensor(f"inputs[{number}]", level, (*finest.shape[:2], "H", "W"), beside=finest)
        if is_known(level.shape[2] * level.shape[3] == 0):
            raise ValueError(f"inputs[{number}] must have pixels, got shape {tuple(level.shape)}")
    if len(scales) != count:
        raise ValueError(f"spatial_scales must have a number for each of {count} levels, got {len(scales)}")
    check_tensor("rois", rois, ("K", 5), beside=finest)
    if offset is not None:
        check_tensor("offset", offset, (rois.shape[0], 2, *output_size), beside=finest)


def _has_offset(*args: Any) -> bool:
    return args[MAX_LEVELS + 1] is not None


_op = TensorOp(
    "pyramid_roi_align",
    tensors=[
        # The function takes the levels in a list, and so names their axes itself, in `_pool`.
        *[
            feature(f"level{n}", "????", grad=True, optional=n > 0, saved=_has_offset)
            for n in range(MAX_LEVELS)
        ],
        coordinate("rois", "??"),
        coordinate("offset", "NCHW", grad=True, optional=True),
    ],
    options=(
        "int[] output_size, float[] spatial_scales, int sampling_ratio, bool aligned, float gamma, "
        "float[] min_sizes"
    ),
    output=Output("NCHW", like="level0", keeps_format=True),
    shape=lambda *args: _rois.pooled_shape(args[0], args[MAX_LEVELS], args[MAX_LEVELS + 2]),
    check=_check,
    check_options=_options,
    check_values=lambda *args: _rois.check_batch_indices(args[0], args[MAX_LEVELS]),
)


@takes_layouts("NCHW", **{f"level{n}": "NCHW" for n in range(MAX_LEVELS)})
def _pool(
    level0: Tensor,
    level1: Tensor | None,
    level2: Tensor | None,
    level3: Tensor | None,
    level4: Tensor | None,
    level5: Tensor | None,
    others: tuple[Any, ...],
) -> Tensor:
    return _op(level0, level1, level2, level3, level4, level5, *others)


@_op.function
def pyramid_roi_align(
    inputs: Sequence[Tensor],
    rois: Tensor,
    output_size: _rois.OutputSize,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    offset: Tensor | None = None,
    gamma: float = 0.1,
    min_sizes: Sequence[float] | None = None,
) -> Tensor:
    """Average-pool each region of interest from the level of a feature pyramid that suits its size.

    An RoI's size is the square root of its area. Its result is that of `roi_align` on its level or, with an
    offset, that of `deform_roi_pool`. A level that gets no RoI has a gradient of zeros.

    Args:
        inputs: One to six levels, `(N, C, H, W)` with the same `N` and `C`, from fine to coarse.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. They get no gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scales: For each level, what takes RoI coordinates to its own: one over its stride.
        sampling_ratio: Samples along each side of a bin, at most 128. With 0, `ceil` of the bin's size.
        aligned: Subtract half a pixel after scaling. If False, an RoI is at least one pixel wide.
        offset: `(K, 2, h, w)`, x first, which moves each bin.
        gamma: A bin moves by `gamma * offset` times the size of the whole RoI.
        min_sizes: For each level after the first, the size from which RoIs go to it. The default is the
            paper's 14 times the stride: 112, 224 and 448 for strides of 4 to 32.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of the first level.
    """
    levels = _as_list("inputs", inputs, "feature maps")
    if not 1 <= len(levels) <= MAX_LEVELS:
        raise ValueError(f"inputs must have 1 to {MAX_LEVELS} levels, got {len(levels)}")
    options = _options(output_size, spatial_scales, sampling_ratio, aligned, gamma, min_sizes)
    args: list[Any] = [*levels, *[None] * (MAX_LEVELS - len(levels)), (rois, offset, *options)]
    return _pool(*args)


class MultiScaleRoIAlign(nn.Module):
    """torchvision's Module of this name, with its arguments and its choice of levels, in one call.

    As there, RoIs are not `aligned`, and the first call infers the levels' strides from their heights.

    Args:
        featmap_names: The keys of the levels to pool from.
        output_size: Bins per RoI, an int or `(h, w)`.
        sampling_ratio: Samples along each side of a bin. With 0 or less, `ceil` of the bin's size.
        canonical_scale: The size of RoI from which the canonical level is used.
        canonical_level: The level whose stride is 2 to this power.
        gamma: A bin moves by `gamma * offset` times the size of the whole RoI.
    """

    scales: list[float] | None

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: _rois.OutputSize,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        gamma: float = 0.1,
    ) -> None:
        super().__init__()
        self.featmap_names = _as_list("featmap_names", featmap_names, "keys")
        self.output_size = _rois.as_output_size(output_size)
        self.sampling_ratio = _rois.as_sampling_ratio(sampling_ratio)
        self.canonical_scale = as_float("canonical_scale", canonical_scale, 0.0)
        self.canonical_level = as_int("canonical_level", canonical_level)
        self.gamma = as_float("gamma", gamma)
        self.scales = None

    def forward(
        self,
        x: dict[str, Tensor],
        boxes: list[Tensor],
        image_shapes: list[tuple[int, int]],
        offset: Tensor | None = None,
    ) -> Tensor:
        """Return `(K, C, h, w)` for the boxes of all images.

        Args:
            x: The levels by name, from fine to coarse.
            boxes: For each image, `(k, 4)`: x1, y1, x2, y2.
            image_shapes: Each image's height and width.
            offset: `(K, 2, h, w)`, x first, which moves each bin.
        """
        levels, scales = _named_levels(x, self.featmap_names), self.scales
        if scales is None:
            scales = inferred_scales(levels, image_shapes)
            if isinstance(scales, list):  # And no stand-in of `torch.fx`.
                self.scales = scales
        options = self.output_size, scales, self.sampling_ratio, False, offset, self.gamma
        min_sizes = _min_sizes(scales, self.canonical_scale, self.canonical_level)
        return pyramid_roi_align(levels, as_rois(boxes), *options, min_sizes)

    def extra_repr(self) -> str:
        return (
            f"featmap_names={self.featmap_names}, output_size={self.output_size}, "
            f"sampling_ratio={self.sampling_ratio}"
        )


@torch.fx.wrap
def _named_levels(x: dict[str, Tensor], names: list[str]) -> list[Tensor]:
    levels = []
    for name, level in x.items():
        if name in names:
            levels.append(level)
    if not levels:
        raise ValueError(f"x must have one of the featmap_names {names}, got {list(x.keys())}")
    return levels


@torch.fx.wrap
def _min_sizes(scales: list[float], canonical_scale: float, canonical_level: int) -> list[float]:
    """torchvision rounds a level's number up from 1e-6 below, and stops at that of the last stride."""
    first, last = [math.floor(0.5 - math.log(each, 2)) for each in [scales[0], scales[-1]]]
    return [
        canonical_scale * 2 ** (number - canonical_level - 1e-6) if number <= last else math.inf
        for number in range(first + 1, first + len(scales))
    ]


@torch.fx.wrap
def inferred_scales(levels: Sequence[Tensor], image_shapes: Sequence[tuple[int, int]]) -> list[float]:
    """Return for each level the power of 2 that is nearest to its share of the tallest image."""
    if len(image_shapes) == 0:
        raise ValueError("image_shapes must have the height and width of each image, got none")
    tallest = max([as_int("an image's height", shape[0], 1) for shape in image_shapes])
    heights = [_height_of(level) for level in levels]
    return [2.0 ** round(math.log2(as_int("a level's height", each, 1) / tallest)) for each in heights]


@takes_layouts("", level="NCHW")
def _height_of(level: Tensor) -> int:
    check_tensor("a level", level, ("N", "C", "H", "W"))
    return int(level.shape[2])


@torch.fx.wrap
def as_rois(boxes: Sequence[Tensor]) -> Tensor:
    rows = []
    for image, each in enumerate(_as_list("boxes", boxes, "tensors, one for each image")):
        check_tensor(f"boxes[{image}]", each, ("K", 4))
        rows.append(nn.functional.pad(each, (1, 0), value=image))
    return torch.cat(rows)
