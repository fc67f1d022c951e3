"""Max pooling over the active sites of a grid."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_int
from mmops.ops._sparse_geometry import MOST_AXES, Sizes, as_sizes, geometry_of
from mmops.ops._sparse_keys import rulebook_for
from mmops.ops.sparse_modules import SparseModule, check_input
from mmops.ops.sparse_rulebook import check_links
from mmops.ops.sparse_structure import SparseConvTensor

__all__ = ["SparseMaxPool", "SparseMaxPool2d", "SparseMaxPool3d", "sparse_max_pool"]

_op = TensorOp(
    "sparse_max_pool",
    tensors=[
        feature("features", "?C", grad=True),
        index("sources", "??", dtype=torch.int32),
        index("targets", "??", dtype=torch.int32),
    ],
    output=Output("?C", like="features"),
    shape=lambda features, sources, targets: (sources.shape[1], features.shape[1]),
    family="sparse_pool",
    check=check_links,
)


@_op.function
def sparse_max_pool(features: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Give output row `m` the largest of the rows `sources[:, m]`, or zeros if it has none.

    Every tied maximum gets the whole gradient. A maximum that is not finite passes none.

    Args:
        features: `(N, C)`.
        sources: `(taps, M)`, as for `sparse_convolution`.
        targets: `(taps, N)`, the same links from the inputs' side.

    Returns:
        `(M, C)`, in the dtype of `features`.
    """
    return _op(features, sources, targets)


class SparseMaxPool(SparseModule):
    """The base of sparse max pooling. Its sites are a convolution's, and only active inputs count.

    Args:
        ndim: The grid's number of axes.
        kernel_size: One number, or one for each axis; so are `stride`, `padding` and `dilation`.
        subm: Keep the input's sites, with the window centred on each.
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        subm: bool = False,
    ) -> None:
        super().__init__()
        self.ndim = ndim = as_int("ndim", ndim, 1, MOST_AXES)
        self.kernel_size = as_sizes("kernel_size", kernel_size, ndim, 1)
        self.stride = as_sizes("stride", stride, ndim, 1)
        self.padding = as_sizes("padding", padding, ndim, 0)
        self.dilation = as_sizes("dilation", dilation, ndim, 1)
        self.subm = bool(subm)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_input(self, input, self.ndim)
        options = self.kernel_size, self.stride, self.padding, self.dilation
        geometry = geometry_of(input.spatial_shape, *options, 0, "submanifold" if self.subm else "regular")
        rulebook = rulebook_for(input, geometry)
        features = sparse_max_pool(input.features, rulebook.sources, rulebook.targets)
        return input.with_sites(features, rulebook.out_indices, geometry.out_shape)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class SparseMaxPool2d(SparseMaxPool):
    """`SparseMaxPool3d` for grids of 2 axes."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        super().__init__(2, kernel_size, stride, padding, dilation)


class SparseMaxPool3d(SparseMaxPool):
    """The largest active input in each window that has one. Unlike torch's, `stride` defaults to 1."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        super().__init__(3, kernel_size, stride, padding, dilation)
