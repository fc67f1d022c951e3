from typing import Any

from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import pool_rois


@backend.kernel("roi_align")
def roi_align(input: Tensor, rois: Tensor, *options: Any) -> Tensor:
    return pool_rois(input, rois, None, *options)
