import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype
from mmops.backends.reference._sparse import blank_output, pairs_of_tap


@backend.kernel("sparse_max_pool")
def sparse_max_pool(features: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    wide = features.to(summed_dtype(features))
    blank = blank_output(sources, len(features), features.shape[1], wide.dtype)
    pairs = [pairs_of_tap(tap_sources, len(features)) for tap_sources in sources]
    largest = blank.where((sources < 0).all(0)[:, None], blank - torch.inf)
    for inputs, outputs in pairs:
        largest = largest.index_put((outputs,), largest[outputs].maximum(wide.detach()[inputs]))
    # `amax` would divide the gradient among ties. Each adds a zero here, which carries all of it.
    output = largest
    for inputs, outputs in pairs:
        gap = wide.index_select(0, inputs) - largest[outputs]
        output = output.index_add(0, outputs, gap.where(gap == 0, 0))
    return output.to(features.dtype)
