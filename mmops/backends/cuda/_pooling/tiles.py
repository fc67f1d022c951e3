"""How the pooling kernels divide their work: a program has a tile of bins by channels.

Threads lie along the channels of NHWC maps. Planar maps, which are NCHW, are transposed to that, unless
the RoIs are too few to pay for it: then threads lie along the bins. All tiles of one block of channels run
before the next block, whose slice of the maps then has the L2 cache to itself. Offsets are 64-bit wherever
channels enter them, which costs one widening multiply.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops import Kernel
from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, Launcher, block_for, blocks
from mmops.backends.cuda._runtime.sums import Sums, largest
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES, TileSize
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS, channels_last, in_format_of, planar

_MOST_INDICES = 2**31 - 2**16
_LONGEST_SIDE = 2**24  # Beyond it, float32 has no number for some pixels.

# Estimates, from counts of cache lines. An RoI costs as much more in planar maps as transposing so many
# pixels does, besides one for each bin; and a launch costs as much as transposing so many elements.
PIXELS_PER_ROI, PIXELS_PER_ROI_BACKWARD = 192, 576
ELEMENTS_PER_LAUNCH = 2**20


def too_large(shape: Sequence[int], bins: int) -> str | None:
    """Return why so many bins can't be pooled from maps of this shape, if they can't."""
    images, _, height, width = shape
    if height > _LONGEST_SIDE or width > _LONGEST_SIDE:
        return f"takes maps of at most {_LONGEST_SIDE} pixels a side, got {height}x{width}"
    if (most := max(images * height * width, bins)) > _MOST_INDICES:
        return f"takes at most {_MOST_INDICES} pixels or bins for each channel, got {most}"
    return None


def pooling_kernel(op: str, tensors: int = 2) -> Callable[[Callable[..., Tensor]], Kernel]:
    """Register a kernel that takes so many tensors, maps and RoIs first, and then the output size."""

    def unsupported(*args: Tensor) -> str | None:
        rows, columns = args[tensors]
        return too_large(args[0].shape, args[1].shape[0] * rows * columns)

    return backend.kernel(op, dtypes=FLOATS, memory_format=BOTH_FORMATS, unsupported=unsupported)


class Pooling:
    """The launches of one call.

    Its kernels take the RoIs, the count of bins, the output size, N, C, H, W, the tile's bins and channels,
    whether the maps are planar, and then arguments of their own. `samples` counts the separate points that
    each bin reads, where it is no average. `share` estimates how many of the RoIs read these maps.
    """

    def __init__(
        self,
        input: Tensor,
        rois: Tensor,
        output_size: Sequence[int],
        backward: bool = False,
        samples: int = 1,
        share: float = 1.0,
    ) -> None:
        self.input, self.rois, self.samples = input, rois, samples
        self.shape = images, channels, height, width = input.shape
        self.rows, self.columns = output_size
        self.count = rois.shape[0] * self.rows * self.columns
        # The gradient of halves is summed in float32, and the pass that rounds it can transpose for free.
        saved = 0 if backward and input.itemsize == 2 else images * height * width
        per_roi = PIXELS_PER_ROI_BACKWARD if backward else PIXELS_PER_ROI
        spent = (per_roi * rois.shape[0] + self.count * samples) * share
        self.planar = input.is_contiguous() and (spent - saved) * channels <= ELEMENTS_PER_LAUNCH

    def arranged(self, maps: Tensor) -> Tensor:
        """Return maps, or a gradient of the result, in the format that the kernels read."""
        return planar(maps) if self.planar else channels_last(maps)

    def gathering_tile(self) -> TileSize:
        if self.planar:
            return TILE_SIZES["pool_planar"]
        bins, widest, warps = TILE_SIZES["pool"]
        width = block_for(self.shape[1], widest, 16)
        # Triton loads four channels at once only where their number is a multiple of 16.
        return TileSize(blocks(bins * widest, width * (4 if self.shape[1] % 16 else 1)), width, warps)

    def _scattering_tile(self) -> TileSize:
        """A wide tile is few warps', so that a thread has several channels of a bin."""
        if self.planar:
            return TILE_SIZES["pool_planar_backward"]
        bins, widest, warps = TILE_SIZES["pool_backward"]
        width = block_for(self.shape[1], widest, 16)
        return TileSize(blocks(bins * widest, width), width, min(blocks(warps * widest, width), 4))

    def launch(self, launcher: Launcher, tile: TileSize, *args: object) -> None:
        bins, channels, warps = tile
        sizes = (self.count, self.rows, self.columns, *self.shape, bins, channels, self.planar)
        programs = blocks(self.count, bins) * blocks(self.shape[1], channels)
        launcher[programs](self.rois, *sizes, *args, num_warps=warps, **NO_SPILLS)

    def gather(self, launcher: Launcher, *options: object, into: Tensor | None = None) -> Tensor:
        """Return what a forward kernel pools: `into`, or a new tensor in the memory format of the maps."""
        input, shape = self.input, (self.rois.shape[0], self.shape[1], self.rows, self.columns)
        if into is not None:
            output, planar_output = into, into.is_contiguous()
        elif planar_output := self.planar or input.is_contiguous():
            output = input.new_empty(shape)
        else:
            output = torch.empty(
                shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last
            )
        maps = input if self.planar else channels_last(input)
        self.launch(launcher, self.gathering_tile(), maps, output, planar_output, *options)
        return output

    def scatter(self, launcher: Launcher, grad_output: Tensor, exact: bool, *options: object) -> Tensor:
        """Return the maps' gradient from a backward kernel, which must annotate `channels` as `tl.int32`.

        That keeps Triton from giving a thread neighbouring channels: before sm_90 an atomic has one value,
        and a warp's would then be strided.
        """
        input, (images, channels, height, width) = self.input, self.shape
        # A sample adds no more than its bin's gradient to a pixel, which may also get one of its own.
        bound = largest(grad_output) * (self.count * self.samples + 1) if exact else None
        sums = Sums(self.shape if self.planar else (images, height, width, channels), input, bound)
        self.launch(launcher, self._scattering_tile(), self.arranged(grad_output), *sums.tensors, *options)
        return sums.total().to(input.dtype) if self.planar else in_format_of(input, sums.total())


class Maps(NamedTuple):
    channels: tl.tensor
    height: tl.tensor
    width: tl.tensor
    pixel_stride: tl.tensor


class Place(NamedTuple):
    """Which bins a program has. `number` runs through all RoIs, and is `real` below their count of bins."""

    number: tl.tensor
    real: tl.tensor
    roi: tl.tensor
    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    channel_block: tl.tensor


class Tile(NamedTuple):
    """A bin that is not `valid` is NaN. `origin` has the channels' offsets in its image's first pixel."""

    valid: tl.tensor
    channel: tl.tensor
    mask: tl.tensor
    origin: tl.tensor


@triton.jit
def maps_of(channels: tl.tensor, height: tl.int32, width: tl.int32, PLANAR: tl.constexpr) -> Maps:
    return Maps(tl.cast(channels, tl.int32), height, width, tl.cast(1 if PLANAR else channels, tl.int32))


@triton.jit
def own_bins(count: tl.int32, rows: tl.int32, columns: tl.int32, BINS: tl.constexpr) -> Place:
    tiles = (count + BINS - 1) // BINS
    number = tl.program_id(0) % tiles * BINS + tl.arange(0, BINS)[None, :, None]
    roi, row, column = (number // columns // rows).to(tl.int64), number // columns % rows, number % columns
    return Place(number, number < count, roi, row, column, rows, columns, tl.program_id(0) // tiles)


@triton.jit
def image_of(index: tl.tensor, images: tl.int32, finite: tl.tensor) -> tl.tensor:
    """Return a batch index as an integer, or -1 for a bin that can't be pooled, and must get no samples."""
    number = tl.where((index >= 0) & (index < 2147483648.0), index, -1.0).to(tl.int32)
    return tl.where(finite & (number < images), number, -1)


@triton.jit
def own_tile(
    place: Place, image: tl.tensor, maps: Maps, CHANNELS: tl.constexpr, PLANAR: tl.constexpr
) -> Tile:
    """The tile's axes are runs of channels, bins, and the channels of a run: 32, or in planar maps 1.

    Triton deals out threads from the last axis, so a thread has the same bin in every run, and works out
    its samples once for all of them.
    """
    RUN: tl.constexpr = 1 if PLANAR else CHANNELS if CHANNELS < 32 else 32
    channel = tl.arange(0, CHANNELS // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    channel += place.channel_block * CHANNELS
    origin = (image * maps.height * maps.width).to(tl.int64) * maps.channels
    origin += channel.to(tl.int64) * (maps.height * maps.width if PLANAR else 1)
    return Tile(image >= 0, channel, place.real & (channel < maps.channels), origin)


@triton.jit
def most_steps(down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Return the trip counts of a tile's loops over rows and columns, given those of its bins."""
    return tl.max(tl.where(across > 0, down, 0)), tl.max(tl.where(down > 0, across, 0))


@triton.jit
def pixel_offset(row: tl.tensor, column: tl.tensor, maps: Maps) -> tl.tensor:
    return (row * maps.width + column).to(tl.int64) * maps.pixel_stride


@triton.jit
def beats(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Tell whether a later value takes the place of a maximum. As in torch, the first NaN does."""
    return ~(value <= best) & (best == best)


@triton.jit
def _result_offset(place: Place, tile: Tile, maps: Maps, PLANAR: tl.constexpr) -> tl.tensor:
    if PLANAR:
        plane = place.roi * maps.channels + tile.channel
        at = plane * (place.rows * place.columns) + (place.row * place.columns + place.column)
    else:
        at = place.number.to(tl.int64) * maps.channels + tile.channel
    return at


@triton.jit
def store_tile(
    output: tl.tensor, values: tl.tensor, place: Place, tile: Tile, maps: Maps, PLANAR: tl.constexpr
) -> None:
    values = tl.where(tile.valid, values, float("nan")).to(output.dtype.element_ty)
    at = _result_offset(place, tile, maps, PLANAR)
    if PLANAR and values.shape[2] > 1:  # Transposed, so that neighbouring threads have neighbouring bins.
        tl.store(output + at.permute(0, 2, 1), values.permute(0, 2, 1), tile.mask.permute(0, 2, 1))
    else:
        tl.store(output + at, values, tile.mask)


@triton.jit
def load_tile(
    grad_output: tl.tensor, place: Place, tile: Tile, maps: Maps, PLANAR: tl.constexpr
) -> tl.tensor:
    """Load the result's gradient. That of a bin which is NaN for its coordinates is left out."""
    return load_widened(grad_output + _result_offset(place, tile, maps, PLANAR), tile.mask & tile.valid)
