"""Multi-scale deformable attention (Zhu et al., Deformable DETR, 2021)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature, index
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _exportable
from mmops.ops._checks import FLOAT_DTYPES, INTEGER_DTYPES, as_bool, as_float, as_int, check_tensor

__all__ = [
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "multi_scale_deformable_attn",
    "multi_scale_deformable_attn_pytorch",
]

Integers = Tensor | Sequence[Any]
_MASKS = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES)


def _attended_shape(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, *_: Any) -> Any:
    return (value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])


def _check(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> None:
    check_tensor("value", value, ("N", "S", "heads", "channels"))
    check_tensor("spatial_shapes", shapes, ("levels", 2), dtypes=INTEGER_DTYPES, beside=value)
    levels = shapes.shape[0]
    check_tensor("level_start_index", starts, (levels,), dtypes=INTEGER_DTYPES, beside=value)
    samples = (value.shape[0], "queries", value.shape[2], levels, "points", 2)
    check_tensor("sampling_locations", locations, samples, beside=value)
    check_tensor("attention_weights", weights, locations.shape[:-1], beside=value)


def _check_levels(value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, *_: Any) -> None:
    shapes, length = spatial_shapes.tolist(), value.shape[1]
    if any(side < 0 for shape in shapes for side in shape):
        raise ValueError(f"spatial_shapes must not be negative, got {shapes}")
    sizes = [height * width for height, width in shapes]
    if sum(sizes) != length:
        raise ValueError(
            f"spatial_shapes must add up to the {length} positions of value, got {shapes}, "
            f"which add up to {sum(sizes)}"
        )
    starts, end = level_start_index.tolist(), 0
    for start, size in sorted(zip(starts, sizes, strict=True)):
        if start != end:
            raise ValueError(
                f"level_start_index must lay levels of {sizes} positions end to end from 0, got {starts}"
            )
        end += size


_op = TensorOp(
    "multi_scale_deform_attn",
    tensors=[
        feature("value", "N???", grad=True),
        index("spatial_shapes", "??"),
        index("level_start_index", "?"),
        coordinate("sampling_locations", "N?????", grad=True),
        coordinate("attention_weights", "N????", grad=True),
    ],
    output=Output("N?C", like="value"),
    shape=_attended_shape,
    check=_check,
    check_values=_check_levels,
)


def _as_level_table(name: str, table: Any, beside: Tensor) -> Tensor:
    """Return a table of levels beside the features. Models often keep it on the host, or as a list."""
    if not isinstance(table, Tensor):
        try:
            table = torch.tensor(table)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{name} must be a tensor or a list of integers, got {table!r}") from None
    return table.to(beside.device) if table.is_cpu and isinstance(beside, Tensor) else table


@_op.function
def _attend(
    value: Tensor,
    spatial_shapes: Integers,
    level_start_index: Integers | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """Sum, for each query and head, weighted bilinear samples from several feature maps.

    The maps are padded with zeros. A NaN or infinite location makes its query's head NaN, and gets no
    gradient. Levels that do not fit `value` raise on the host, and give NaN on an accelerator.

    Args:
        value: `(N, S, heads, channels)`: the maps, flattened and joined.
        spatial_shapes: `(levels, 2)`: each map's height and width. Their products add up to `S`.
        level_start_index: `(levels,)`: where each map starts in `S`. With None, one follows the other.
        sampling_locations: `(N, queries, heads, levels, points, 2)`: x and y, with 0 and 1 at the edges.
        attention_weights: `(N, queries, heads, levels, points)`.
        im2col_step: Accepted, and has no effect.

    Returns:
        `(N, queries, heads * channels)`, in the dtype of `value`.
    """
    shapes = _as_level_table("spatial_shapes", spatial_shapes, value)
    if level_start_index is None:
        check_tensor("spatial_shapes", shapes, ("levels", 2), dtypes=INTEGER_DTYPES)
        sizes = shapes.prod(1)
        starts = sizes.cumsum(0) - sizes
    else:
        starts = _as_level_table("level_start_index", level_start_index, value)
    return _op(value, shapes, starts, sampling_locations, attention_weights)


class MultiScaleDeformableAttnFunction:
    """The op under mmcv's name: call `MultiScaleDeformableAttnFunction.apply`."""

    apply = staticmethod(_attend)


@takes_layouts("N?C", value="N???", sampling_locations="N...", attention_weights="N...")
def multi_scale_deformable_attn(
    value: Tensor,
    spatial_shapes: Integers,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    level_start_index: Integers | None = None,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """Sum, for each query and head, weighted bilinear samples from several feature maps.

    It follows the rules of `MultiScaleDeformableAttnFunction.apply`, and runs the same kernels.

    Args:
        value: `(N, S, heads, channels)`: the maps, flattened and joined.
        spatial_shapes: `(levels, 2)`: each map's height and width, as a tensor or a list.
        sampling_locations: `(N, queries, heads, levels, points, 2)`: x and y, with 0 and 1 at the edges.
        attention_weights: `(N, queries, heads, levels, points)`.
        level_start_index: `(levels,)`: where each map starts in `S`. By default one follows the other.
        points_per_level: For levels with different numbers of points. The locations and weights then have
            one axis, of `sum(points_per_level)`, in place of `levels, points`.

    Returns:
        `(N, queries, heads * channels)`, in the dtype of `value`.
    """
    if points_per_level is not None:
        counts = [as_int("points_per_level", count, 0) for count in points_per_level]
        if len(counts) != len(spatial_shapes):
            raise ValueError(
                f"points_per_level must have a count for each of {len(spatial_shapes)} levels, got {counts}"
            )
        check_tensor("sampling_locations", sampling_locations, ("N", "queries", "heads", sum(counts), 2))
        check_tensor("attention_weights", attention_weights, sampling_locations.shape[:-1])
        # The added points lie outside the maps, so that they read nothing.
        sampling_locations = _with_equal_levels(sampling_locations, counts, -2.0)
        attention_weights = _with_equal_levels(attention_weights, counts, 0.0)
    return _attend(value, spatial_shapes, level_start_index, sampling_locations, attention_weights)


def _with_equal_levels(samples: Tensor, counts: list[int], filler: float) -> Tensor:
    """Split axis 3 into levels and points, and fill each level up to the largest count."""
    most = max(counts) if counts else 0
    if sum(counts) < most * len(counts):
        filling = samples.new_full((), filler).expand(*samples.shape[:3], most, *samples.shape[4:])
        pieces = []
        for level in samples.split(counts, dim=3):
            pieces += [level, filling[:, :, :, level.shape[3] :]]
        samples = torch.cat(pieces, dim=3)
    return samples.unflatten(3, (len(counts), most))


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    spatial_shapes: Integers | None = None,
    sampling_locations: Tensor | None = None,
    attention_weights: Tensor | None = None,
    *,
    value_spatial_shapes: Integers | None = None,
) -> Tensor:
    """`multi_scale_deformable_attn` under mmcv's name. It runs the same kernels, not plain torch.

    The first four arguments are required. `value_spatial_shapes` is mmcv's keyword for `spatial_shapes`.
    """
    if spatial_shapes is not None and value_spatial_shapes is not None:
        raise TypeError("spatial_shapes and value_spatial_shapes name the same argument, got both")
    shapes = value_spatial_shapes if spatial_shapes is None else spatial_shapes
    arguments: tuple[Any, ...] = value, shapes, None, sampling_locations, attention_weights
    return _attend(*arguments)


def _sequences(module: MultiScaleDeformableAttention) -> str:
    return "N?C" if module.batch_first else "?NC"


class MultiScaleDeformableAttention(nn.Module):
    """Attention in which each query predicts a few places to look at, around its reference point.

    Args:
        embed_dims: Channels of the queries, the values and the result.
        num_heads: Heads, which share the projected value's channels equally.
        num_levels: Feature maps.
        num_points: Samples for each head and level.
        im2col_step: Stored, and has no effect. So are `norm_cfg` and `init_cfg`.
        dropout: Applied to the result, before the residual is added.
        batch_first: Whether tensors are `(N, length, embed_dims)` and not `(length, N, embed_dims)`.
        value_proj_ratio: The projected value's channels, as a multiple of `embed_dims`.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        self.embed_dims = as_int("embed_dims", embed_dims, 1)
        self.num_heads = as_int("num_heads", num_heads, 1)
        self.num_levels = as_int("num_levels", num_levels, 1)
        self.num_points = as_int("num_points", num_points, 1)
        self.batch_first = as_bool("batch_first", batch_first)
        self.im2col_step, self.norm_cfg, self.init_cfg = im2col_step, norm_cfg, init_cfg
        projected = int(self.embed_dims * as_float("value_proj_ratio", value_proj_ratio, 0.0))
        if projected == 0 or projected % self.num_heads:
            raise ValueError(
                f"embed_dims * value_proj_ratio must be a positive multiple of num_heads, {self.num_heads}, "
                f"got {projected}"
            )
        samples = self.num_heads * self.num_levels * self.num_points
        self.dropout = nn.Dropout(dropout)
        self.sampling_offsets = nn.Linear(self.embed_dims, 2 * samples)
        self.attention_weights = nn.Linear(self.embed_dims, samples)
        self.value_proj = nn.Linear(self.embed_dims, projected)
        self.output_proj = nn.Linear(projected, self.embed_dims)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self) -> None:
        """Start with equal weights, each head looking its own way, and its k-th point k pixels away."""
        for layer in (self.sampling_offsets, self.attention_weights):
            layer.weight.zero_()
        for layer in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)
        for layer in (self.attention_weights, self.value_proj, self.output_proj):
            layer.bias.zero_()
        angles = torch.arange(self.num_heads) * (math.tau / self.num_heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        steps = directions / directions.abs().amax(1, keepdim=True)
        offsets = steps[:, None, None] * torch.arange(1, self.num_points + 1)[:, None]
        self.sampling_offsets.bias.view(self.num_heads, self.num_levels, self.num_points, 2).copy_(offsets)
        self.is_init = True  # An enclosing mmengine module then leaves these weights alone.

    @takes_layouts(
        _sequences,
        query=_sequences,
        value=_sequences,
        identity=_sequences,
        residual=_sequences,
        query_pos=_sequences,
        key_padding_mask="N?",
        reference_points="N???",
    )
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Integers | None = None,
        level_start_index: Integers | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Return the attended values plus `identity`, in the shape of `query`.

        Args:
            query: `(queries, N, embed_dims)`, or with `batch_first` `(N, queries, embed_dims)`.
            key: Not used, nor are the keywords that a transformer layer passes to other kinds of attention.
            value: The flattened maps, with axes like those of `query`. Default: `query`.
            identity: The residual, also taken as `residual`. Default: `query`.
            query_pos: Added to `query`.
            key_padding_mask: `(N, S)`, true where `value` is padding.
            reference_points: `(N, queries, levels, 2)` as x, y in 0..1; or with 4 columns, boxes as
                cx, cy, w, h. Required.
            spatial_shapes: `(levels, 2)`: each map's height and width. Required.
            level_start_index: `(levels,)`: where each map starts. By default one follows the other.
        """
        value = query if value is None else value
        identity = kwargs.get("residual") if identity is None else identity
        identity = query if identity is None else identity
        query = self._batch_major("query", query if query_pos is None else query + query_pos, "N")
        images, queries = query.shape[:2]
        value = self.value_proj(self._batch_major("value", value, images))
        if key_padding_mask is not None:
            check_tensor("key_padding_mask", key_padding_mask, value.shape[:2], dtypes=_MASKS, beside=value)
            value = value.masked_fill(key_padding_mask.bool().unsqueeze(-1), 0)

        # Half precision can't tell the pixels of a large map apart.
        precise = torch.promote_types(query.dtype, torch.float32)
        samples = (images, queries, self.num_heads, self.num_levels, self.num_points)
        offsets = self.sampling_offsets(query).view(*samples, 2).to(precise)
        weights = self.attention_weights(query).view(samples).flatten(3).softmax(3, dtype=precise)
        shapes = _as_level_table("spatial_shapes", spatial_shapes, query)
        check_tensor("spatial_shapes", shapes, (self.num_levels, 2), dtypes=INTEGER_DTYPES, beside=query)
        attended = _attend(
            value.unflatten(2, (self.num_heads, value.shape[2] // self.num_heads)),
            shapes,
            level_start_index,
            self._locations(reference_points, offsets, shapes),
            weights.view(samples),
        )
        output = self.output_proj(attended)
        return identity + self.dropout(output if self.batch_first else output.transpose(0, 1))

    def _batch_major(self, name: str, tokens: Tensor, images: int | str) -> Tensor:
        leading = (images, "length") if self.batch_first else ("length", images)
        check_tensor(name, tokens, (*leading, self.embed_dims))
        return tokens if self.batch_first else tokens.transpose(0, 1)

    def _locations(self, reference_points: Any, offsets: Tensor, shapes: Tensor) -> Tensor:
        """Place the offsets: in pixels from a point, or in a box whose edge the last point starts on."""
        check_tensor(
            "reference_points", reference_points, ("N", "queries", "levels", "2 or 4"), beside=offsets
        )
        *leading, columns = reference_points.shape
        expected = (offsets.shape[0], offsets.shape[1], self.num_levels)
        if columns not in (2, 4) or any(a != b and a != 1 for a, b in zip(leading, expected, strict=True)):
            raise ValueError(
                f"reference_points must have shape ({', '.join(map(str, expected))}, 2 or 4), "
                f"got {tuple(reference_points.shape)}"
            )
        anchors = reference_points[:, :, None, :, None]
        if columns == 2:
            return _exportable.addcdiv(anchors, offsets, shapes.flip(1)[:, None].to(offsets.dtype))
        return torch.addcmul(anchors[..., :2], offsets, anchors[..., 2:], value=0.5 / self.num_points)

    def extra_repr(self) -> str:
        return (
            f"num_heads={self.num_heads}, num_levels={self.num_levels}, num_points={self.num_points}, "
            f"batch_first={self.batch_first}"
        )
