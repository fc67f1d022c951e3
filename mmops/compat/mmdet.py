"""Adds `PyramidRoIExtractor` to the registry of MMDetection, when a config names it in `custom_imports`."""

from __future__ import annotations

from collections.abc import Sequence

from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from mmops.ops.pyramid_roi_align import MAX_LEVELS, pyramid_roi_align


@MODELS.register_module()
class PyramidRoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor`, with its arguments and its choice of levels, in one call of `pyramid_roi_align`.

    That call serves a `roi_layer` of `RoIAlign` that averages. With any other layer, or a
    `roi_scale_factor`, it pools a level at a time, as its base class does.
    """

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        layer = self.roi_layers[0]
        is_average = type(layer) is RoIAlign and layer.pool_mode == "avg"
        if not is_average or roi_scale_factor is not None or len(feats) > MAX_LEVELS:
            return super().forward(feats, rois, roi_scale_factor)
        return pyramid_roi_align(
            feats,
            rois,
            layer.output_size,
            [each.spatial_scale for each in self.roi_layers][: len(feats)],
            layer.sampling_ratio,
            layer.aligned,
            # MMDetection adds 1e-6 before it takes the logarithm.
            min_sizes=[self.finest_scale * (2**level - 1e-6) for level in range(1, len(feats))],
        )
