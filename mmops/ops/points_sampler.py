"""Sampling by position and by features (Yang et al., 3DSSD, 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_choice, as_int, check_tensor
from mmops.ops.furthest_point_sample import furthest_point_sample, furthest_point_sample_with_features

__all__ = ["PointsSampler"]

_MODES = {"DFPSSampler": "D-FPS", "FFPSSampler": "F-FPS", "FSSampler": "FS"}


class PointsSampler(nn.Module):
    """Sample consecutive slices of each cloud, each in its own way. The three lists have an entry a slice.

    Args:
        num_point: Samples from the slice.
        fps_mod_list: "D-FPS" samples by position, and "F-FPS" by position and features together. "FS" gives
            the samples of F-FPS and then those of D-FPS, and so twice as many.
        fps_sample_range_list: Where the slice ends and the next one starts. The last may be -1, for `N`.
    """

    def __init__(
        self,
        num_point: Sequence[int],
        fps_mod_list: Sequence[str] = ["D-FPS"],
        fps_sample_range_list: Sequence[int] = [-1],
    ) -> None:
        super().__init__()
        lists = (num_point, fps_mod_list, fps_sample_range_list)
        if not all(isinstance(each, Sequence) and 0 < len(each) == len(num_point) for each in lists):
            raise ValueError(
                f"num_point, fps_mod_list and fps_sample_range_list must be lists of one length, got {lists}"
            )
        self.num_point = [as_int("num_point", each, 0) for each in num_point]
        self.fps_mod_list = [as_choice("fps_mod_list", each, list(_MODES.values())) for each in fps_mod_list]
        self.fps_sample_range_list = [as_int("fps_sample_range_list", each) for each in fps_sample_range_list]
        *inner, last = self.fps_sample_range_list
        bounds = [0, *inner] if last == -1 else [0, *inner, last]
        if bounds != sorted(set(bounds)):
            raise ValueError(
                "fps_sample_range_list must hold rising ends of slices, with -1 only as the last, "
                f"got {self.fps_sample_range_list}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "fps_mod_list" not in state:  # mmcv keeps a Module for each mode.
            self.fps_mod_list = [_MODES[type(each).__name__] for each in self._modules.pop("samplers")]  # type: ignore[union-attr]

    @takes_layouts("N?", points_xyz="N??", features="NC?")
    def forward(self, points_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Sample clouds `(B, N, 3)`, with features `(B, C, N)` unless every slice is "D-FPS".

        Returns:
            int32 `(B, samples)`: the slices' samples end to end, as indices into the whole cloud.
        """
        check_tensor("points_xyz", points_xyz, ("B", "N", 3))
        clouds, points, _ = points_xyz.shape
        samples, start = [], 0
        for count, mode, end in zip(
            self.num_point, self.fps_mod_list, self.fps_sample_range_list, strict=True
        ):
            if end > points or 0 < start == points:
                raise ValueError(
                    f"each slice of fps_sample_range_list {self.fps_sample_range_list} must lie within "
                    f"the {points} points of points_xyz"
                )
            part = slice(start, None if end == -1 else end)
            if mode != "D-FPS":
                if features is None:
                    raise ValueError(f"{mode} needs features, got None")
                check_tensor("features", features, (clouds, "C", points), beside=points_xyz)
                joined = torch.cat([points_xyz[:, part].transpose(1, 2), features[:, :, part]], 1)
                samples.append(furthest_point_sample_with_features(joined, count) + start)
            if mode != "F-FPS":
                samples.append(furthest_point_sample(points_xyz[:, part], count) + start)
            start = end
        return torch.cat(samples, 1)

    def extra_repr(self) -> str:
        return (
            f"num_point={self.num_point}, fps_mod_list={self.fps_mod_list}, "
            f"fps_sample_range_list={self.fps_sample_range_list}"
        )
