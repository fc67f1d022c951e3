"""Both kernels of a pooling op, from what it does with a tile of bins.

An op brings three steps. `options` is its scale, its count of samples, and 1 if it is aligned.

- `locate(rois, place, images, maps, options)` returns each bin's image, as `image_of` does, and its geometry.
- `pool(zeros, input, geometry, tile, maps)` returns the bins' values.
- `spread(sums, gradient, input, geometry, tile, maps)` adds their gradient to `sums`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.tiles import Pooling, load_tile, maps_of, own_bins, own_tile, store_tile
from mmops.backends.cuda._runtime.arithmetic import zero_sums
from mmops.backends.cuda._runtime.launch import kernel


class Steps(NamedTuple):
    locate: triton.JITFunction
    pool: triton.JITFunction
    spread: triton.JITFunction
    spread_reads_input: bool = False

    def forward(
        self, pooling: Pooling, scale: float = 1.0, samples: int = 0, aligned: bool = False
    ) -> Tensor:
        return pooling.gather(_gather, scale, samples, int(aligned), self.locate, self.pool)

    def backward(
        self,
        grad_output: Tensor,
        pooling: Pooling,
        exact: bool,
        scale: float = 1.0,
        samples: int = 0,
        aligned: bool = False,
    ) -> Tensor:
        maps = pooling.arranged(pooling.input) if self.spread_reads_input else None
        options = scale, samples, int(aligned), self.locate, self.spread
        return pooling.scatter(_scatter, grad_output, exact, maps, *options)


@kernel
def _gather(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    input: tl.tensor,
    output: tl.tensor,
    PLANAR_OUTPUT: tl.constexpr,
    spatial_scale: tl.float64,
    samples: tl.int32,
    aligned: tl.int32,
    locate: tl.constexpr,
    pool: tl.constexpr,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    image, geometry = locate(rois, place, images, maps, (spatial_scale, samples, aligned))
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    pooled = pool(zero_sums(tile.mask.shape, input), input, geometry, tile, maps)
    store_tile(output, pooled, place, tile, maps, PLANAR_OUTPUT)


@kernel
def _scatter(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
    spatial_scale: tl.float64,
    samples: tl.int32,
    aligned: tl.int32,
    locate: tl.constexpr,
    spread: tl.constexpr,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    image, geometry = locate(rois, place, images, maps, (spatial_scale, samples, aligned))
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    gradient = load_tile(grad_output, place, tile, maps, PLANAR)
    spread((floats, integers, scale), gradient, input, geometry, tile, maps)
