"""Deformable RoI pooling (Dai et al., 2017) and its modulated form (Zhu et al., 2019)."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops._versions import is_known
from mmops.layout._functions import takes_layouts
from mmops.ops import _rois
from mmops.ops._checks import as_float, as_int, check_tensor, has_shape

__all__ = ["DeformRoIPool", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack", "deform_roi_pool"]


def _options(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, gamma: Any
) -> tuple[tuple[int, int], float, int, float]:
    return (
        _rois.as_output_size(output_size),
        _rois.as_spatial_scale(spatial_scale),
        _rois.as_sampling_ratio(sampling_ratio),
        as_float("gamma", gamma),
    )


def _is_absent(offset: Any) -> bool:
    return offset is None or (isinstance(offset, Tensor) and is_known(offset.numel() == 0))


def _check(input: Tensor, rois: Tensor, offset: Tensor | None, output_size: tuple[int, int], *_: Any) -> None:
    _rois.check_map_and_rois(input, rois)
    if not _is_absent(offset):
        check_tensor("offset", offset, (rois.shape[0], 2, *output_size), beside=input)


_op = TensorOp(
    "deform_roi_pool",
    tensors=[
        feature("input", "NCHW", grad=True, saved=lambda input, rois, offset, *_: not _is_absent(offset)),
        coordinate("rois", "??"),
        coordinate("offset", "NCHW", grad=True, optional=True),
    ],
    options="int[] output_size, float spatial_scale, int sampling_ratio, float gamma",
    output=_rois.POOLED,
    shape=lambda input, rois, offset, output_size, *_: _rois.pooled_shape(input, rois, output_size),
    check=_check,
    check_options=_options,
    check_values=_rois.check_batch_indices,
)


@_op.function
def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: _rois.OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Average-pool each region of interest to a grid of bins, each moved by its own offset.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. They get no gradient.
        offset: `(K, 2, h, w)`, x first. None, or any tensor with no elements, means no offset, which
            gives aligned `roi_align`.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.
        sampling_ratio: Samples along each side of a bin, at most 128. With 0, `ceil` of the bin's size.
        gamma: A bin moves by `gamma * offset` times the size of the whole RoI.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `input`.
    """
    if offset is not None and _is_absent(offset):
        _rois.check_map_and_rois(input, rois)
        # One that wants a gradient stays in the graph; it reaches the kernel as None all the same.
        keeps = offset.requires_grad or has_shape(offset, (rois.shape[0], 2, "h", "w"))
        offset = offset.to(input.device) if keeps else None
    return _op(input, rois, offset, *_options(output_size, spatial_scale, sampling_ratio, gamma))


class DeformRoIPool(nn.Module):
    """`deform_roi_pool` with its options stored."""

    def __init__(
        self,
        output_size: _rois.OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__()
        self.output_size = _rois.as_output_size(output_size)
        self.spatial_scale = _rois.as_spatial_scale(spatial_scale)
        self.sampling_ratio = _rois.as_sampling_ratio(sampling_ratio)
        self.gamma = as_float("gamma", gamma)

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        return deform_roi_pool(
            input, rois, offset, self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, gamma={self.gamma}"
        )


class DeformRoIPoolPack(DeformRoIPool):
    """Pools without offsets, predicts the offsets from that, and pools again. They start at zero.

    Args:
        output_channels: The channels of the input, and so of the output.
        deform_fc_channels: The width of the hidden layers that predict the offsets.
    """

    def __init__(
        self,
        output_size: _rois.OutputSize,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels = as_int("output_channels", output_channels, 1)
        self.deform_fc_channels = as_int("deform_fc_channels", deform_fc_channels, 1)
        self.offset_fc = self._predictor(hidden_layers=2, planes=2)

    @takes_layouts("NCHW", input="NCHW")
    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        return self._pool_twice(input, rois)[0]

    def _pool_twice(self, input: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deformed pooling, and the flattened plain pooling that its offsets came from."""
        if isinstance(input, Tensor):
            check_tensor("input", input, ("N", self.output_channels, "H", "W"))
        plain = super().forward(input, rois).flatten(1)
        offset = self.offset_fc(plain).unflatten(1, (2, *self.output_size))
        return super().forward(input, rois, offset), plain

    def _predictor(self, hidden_layers: int, planes: int) -> nn.Sequential:
        bins = self.output_size[0] * self.output_size[1]
        widths = [bins * self.output_channels, *[self.deform_fc_channels] * hidden_layers]
        layers: list[nn.Module] = []
        for width_in, width_out in itertools.pairwise(widths):
            layers += [nn.Linear(width_in, width_out), nn.ReLU(inplace=True)]
        last = nn.Linear(widths[-1], bins * planes)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        return nn.Sequential(*layers, last)


class ModulatedDeformRoIPoolPack(DeformRoIPoolPack):
    """`DeformRoIPoolPack` that also scales each bin by a predicted mask, which starts at one half."""

    def __init__(
        self,
        output_size: _rois.OutputSize,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(
            output_size, output_channels, deform_fc_channels, spatial_scale, sampling_ratio, gamma
        )
        self.mask_fc = self._predictor(hidden_layers=1, planes=1).append(nn.Sigmoid())

    @takes_layouts("NCHW", input="NCHW")
    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        pooled, plain = self._pool_twice(input, rois)
        return pooled * self.mask_fc(plain).unflatten(1, (1, *self.output_size))
