from collections.abc import Sequence

from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import pool_rois


@backend.kernel("deform_roi_pool")
def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    return pool_rois(input, rois, offset, output_size, spatial_scale, sampling_ratio, gamma=gamma)
