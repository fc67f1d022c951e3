"""Grouping the features of each centre's neighbours (Qi et al., PointNet++, 2017)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _clouds
from mmops.ops._checks import INTEGER_DTYPES, as_bool, as_float, as_int, check_tensor
from mmops.ops.ball_query import ball_query
from mmops.ops.knn import knn

__all__ = ["GroupAll", "QueryAndGroup", "grouping_operation"]

_COUNTS = ("features_batch_cnt", "indices_batch_cnt")


def _check(features: Tensor, indices: Tensor, counts: Tensor | None, index_counts: Tensor | None) -> None:
    is_stacked = _clouds.are_stacked(_COUNTS, counts, index_counts)
    check_tensor("features", features, ("N", "C") if is_stacked else ("B", "C", "N"))
    shape = ("M", "K") if is_stacked else (features.shape[0], "M", "K")
    check_tensor("indices", indices, shape, dtypes=INTEGER_DTYPES, beside=features)
    _clouds.check_point_count("features", features.shape[0 if is_stacked else 2])


def _check_values(
    features: Tensor, indices: Tensor, counts: Tensor | None, index_counts: Tensor | None
) -> None:
    if features.dim() == 3:
        _clouds.check_indices(indices, features.shape[2])
        return
    _clouds.check_counts(_COUNTS[0], counts, features)
    _clouds.check_counts(_COUNTS[1], index_counts, indices)
    if counts is not None and index_counts is not None:
        start = 0
        for points, rows in zip(counts.tolist(), index_counts.tolist(), strict=True):
            _clouds.check_indices(indices[start : start + rows], points, start)
            start += rows


_op = TensorOp(
    "grouping_operation",
    tensors=[
        feature("features", "?C...", grad=True, saved=False),
        index("indices", "???", dtype=_clouds.INDEX_DTYPES),
        *(index(name, "?", optional=True) for name in _COUNTS),
    ],
    output=Output("?C...", like="features"),
    shape=lambda features, indices, *_: (indices.shape[0], features.shape[1], *indices.shape[1:]),
    family="group_points",
    check=_check,
    check_values=_check_values,
)


@_op.function
def grouping_operation(
    features: Tensor,
    indices: Tensor,
    features_batch_cnt: Tensor | None = None,
    indices_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Take the features of each centre's neighbours.

    Args:
        features: `(B, C, N)`; with counts, clouds stacked end to end as `(N, C)`.
        indices: `(B, M, K)`; with counts, `(M, K)`, and each counts within its own cloud.
        features_batch_cnt: `(B,)`, the points of each stacked cloud.
        indices_batch_cnt: `(B,)`, the centres of each stacked cloud.

    Returns:
        `(B, C, M, K)`; stacked, `(M, C, K)`.
    """
    return _op(features, indices, features_batch_cnt, indices_batch_cnt)


class QueryAndGroup(nn.Module):
    """Find each centre's neighbours, and group their offsets from it and their features.

    Args:
        max_radius: Of `ball_query`. None takes the nearest points by `knn`, in any number of dimensions.
        sample_num: Neighbours for each centre.
        min_radius: Of `ball_query`.
        use_xyz: Whether the offsets are the first three channels.
        return_grouped_xyz: Also return the neighbours' own positions, `(B, 3, M, sample_num)`.
        normalize_xyz: Divide the offsets by `max_radius`.
        uniform_sample: Sort the distinct neighbours, and pad with random ones of them, not with the first.
        return_unique_cnt: Also return how many are distinct, as float32 `(B, M)`. Needs `uniform_sample`.
        return_grouped_idx: Also return the indices, `(B, M, sample_num)`.
    """

    def __init__(
        self,
        max_radius: float | None,
        sample_num: int,
        min_radius: float = 0.0,
        use_xyz: bool = True,
        return_grouped_xyz: bool = False,
        normalize_xyz: bool = False,
        uniform_sample: bool = False,
        return_unique_cnt: bool = False,
        return_grouped_idx: bool = False,
    ) -> None:
        super().__init__()
        self.max_radius = None if max_radius is None else as_float("max_radius", max_radius, 0.0)
        self.sample_num = as_int("sample_num", sample_num, 1)
        self.min_radius = as_float("min_radius", min_radius, 0.0)
        self.use_xyz = as_bool("use_xyz", use_xyz)
        self.return_grouped_xyz = as_bool("return_grouped_xyz", return_grouped_xyz)
        self.normalize_xyz = as_bool("normalize_xyz", normalize_xyz)
        self.uniform_sample = as_bool("uniform_sample", uniform_sample)
        self.return_unique_cnt = as_bool("return_unique_cnt", return_unique_cnt)
        self.return_grouped_idx = as_bool("return_grouped_idx", return_grouped_idx)
        if self.return_unique_cnt and not self.uniform_sample:
            raise ValueError("return_unique_cnt needs uniform_sample=True")
        if self.normalize_xyz and self.max_radius is None:
            raise ValueError("normalize_xyz needs a max_radius, got None")

    @takes_layouts("NC??", features="NC?", points_xyz="N??", center_xyz="N??")
    def forward(
        self, points_xyz: Tensor, center_xyz: Tensor, features: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Group clouds `(B, N, 3)` and their features `(B, C, N)` round centres `(B, M, 3)`.

        Returns:
            `(B, 3 + C, M, sample_num)`. With extras, a tuple: that, then positions, counts and indices.
        """
        columns = "D" if self.max_radius is None else 3
        _clouds.check_clouds(("points_xyz", "center_xyz"), points_xyz, center_xyz, columns)
        _check_features(features, points_xyz)
        if features is None and not self.use_xyz:
            raise ValueError("with use_xyz=False there must be features, got None")
        if self.max_radius is None:
            indices = knn(self.sample_num, points_xyz, center_xyz).transpose(1, 2).contiguous()
        else:
            indices = ball_query(self.min_radius, self.max_radius, self.sample_num, points_xyz, center_xyz)
        counts = []
        if self.uniform_sample:
            indices, distinct = _padded_at_random(indices)
            counts = [distinct.float()] * self.return_unique_cnt
        channels, positions = [], []
        if self.use_xyz or self.return_grouped_xyz:
            positions = [grouping_operation(points_xyz.transpose(1, 2), indices)]
        if self.use_xyz:
            offsets = positions[0] - center_xyz.transpose(1, 2).unsqueeze(3)
            channels.append(offsets / self.max_radius if self.normalize_xyz and self.max_radius else offsets)
        if features is not None:
            channels.append(grouping_operation(features, indices))
        grouped = torch.cat(channels, 1) if len(channels) > 1 else channels[0]
        extras = positions * self.return_grouped_xyz + counts + [indices] * self.return_grouped_idx
        return (grouped, *extras) if extras else grouped

    def extra_repr(self) -> str:
        return f"max_radius={self.max_radius}, sample_num={self.sample_num}, min_radius={self.min_radius}"


class GroupAll(nn.Module):
    """Make one group of each whole cloud.

    Args:
        use_xyz: Whether the positions are the first three channels. Without features they always are.
    """

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = as_bool("use_xyz", use_xyz)

    @takes_layouts("NC??", features="NC?", xyz="N??")
    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Return `(B, 3 + C, 1, N)` for clouds `(B, N, 3)` and features `(B, C, N)`. `new_xyz` is unused."""
        check_tensor("xyz", xyz, ("B", "N", 3))
        _check_features(features, xyz)
        if features is None:
            return xyz.transpose(1, 2).unsqueeze(2)
        return (torch.cat([xyz.transpose(1, 2), features], 1) if self.use_xyz else features).unsqueeze(2)

    def extra_repr(self) -> str:
        return f"use_xyz={self.use_xyz}"


def _check_features(features: Tensor | None, xyz: Tensor) -> None:
    if features is not None:
        check_tensor("features", features, (xyz.shape[0], "C", xyz.shape[1]), beside=xyz)


def _padded_at_random(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows of their distinct indices, sorted, then random ones of those; and how many are distinct."""
    ordered = indices.sort(2).values
    repeats = ordered.diff(dim=2, prepend=ordered[..., :1] - 1) == 0
    distinct = ordered.masked_fill(repeats, torch.iinfo(torch.int32).max).sort(2).values
    counts, slots = (~repeats).sum(2, keepdim=True), torch.arange(indices.shape[2], device=indices.device)
    drawn = torch.randint(2**62, indices.shape, device=indices.device) % counts
    return distinct.gather(2, slots.where(slots < counts, drawn)), counts.squeeze(2)
