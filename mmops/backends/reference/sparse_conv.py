from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype
from mmops.backends.reference._sparse import blank_output, pairs_of_tap


@backend.kernel("sparse_convolution")
def sparse_convolution(features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Gather, multiply and add, one tap at a time."""
    dtype = summed_dtype(features)
    wide, output = features.to(dtype), blank_output(sources, len(features), weight.shape[2], dtype)
    for tap_sources, tap_weight in zip(sources, weight.to(dtype), strict=True):
        inputs, outputs = pairs_of_tap(tap_sources, len(features))
        output = output.index_add(0, outputs, wide.index_select(0, inputs) @ tap_weight)
    return output.to(features.dtype)
