"""How the pooling kernels divide their work: a program has a tile of bins by channels.

Threads lie along the channels of NHWC maps. All tiles of one block of channels run before the next block,
whose slice of the maps then has the L2 cache to itself. Offsets are 64-bit wherever channels enter them,
which costs one widening multiply.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.bins import Entries, bin_count, read
from mmops.backends.cuda._runtime.arithmetic import load_widened
from mmops.backends.cuda._runtime.launch import NO_SPILLS, Launcher, block_for, blocks
from mmops.backends.cuda._runtime.sums import Sums, largest
from mmops.backends.cuda._runtime.transpose import channels_last, in_format_of


def gathering_tile(channels: int) -> tuple[int, int]:
    """Return the tile that gives each thread of four warps two loads for each pixel.

    Triton loads four channels at once where their number is a multiple of 16.
    """
    width = block_for(channels, 64, 16)
    return (1024 if channels % 16 == 0 else 256) // width, width


def launch(
    launcher: Launcher, tile: tuple[int, int], input: Tensor, table: Tensor, *args: Any, **options: Any
) -> None:
    """Launch a kernel that takes the table, its count of bins, C, H, W, the tile's shape, and `args`."""
    count = bin_count(table)
    programs = blocks(count, tile[0]) * blocks(input.shape[1], tile[1])
    launcher[programs](table, count, *input.shape[1:], *tile, *args, **options, **NO_SPILLS)


def gather(launcher: Launcher, input: Tensor, table: Tensor, *options: Any) -> Tensor:
    """Return what a forward kernel pools, in the memory format of `input`."""
    _, rois, rows, columns = table.shape
    planar = input.is_contiguous()
    output = torch.empty(
        (rois, input.shape[1], rows, columns),
        dtype=input.dtype,
        device=input.device,
        memory_format=torch.contiguous_format if planar else torch.channels_last,
    )
    tile = gathering_tile(input.shape[1])
    launch(launcher, tile, input, table, channels_last(input), output, rows * columns, planar, *options)
    return output


def scatter(
    launcher: Launcher, grad_output: Tensor, input: Tensor, table: Tensor, exact: bool, *options: Any
) -> Tensor:
    """Return the maps' gradient from a backward kernel, which must annotate `channels` as `tl.int32`.

    That keeps Triton from giving a thread neighbouring channels: before sm_90 an atomic has one value,
    and a warp's would then be strided. A wide tile is one warp's, so that a thread has several channels
    of a bin all the same.
    """
    images, channels, height, width = input.shape
    # A bin adds no more than its own gradient to a pixel.
    bound = largest(grad_output) * bin_count(table) if exact else None
    sums = Sums((images, height, width, channels), input, bound)
    block = block_for(channels, 128, 16)
    tensors = (channels_last(grad_output), *sums.tensors)
    launch(launcher, (256 // block, block), input, table, *tensors, *options, num_warps=min(128 // block, 4))
    return in_format_of(input, sums.total())


class Tile(NamedTuple):
    """`origin` has the offsets of the channels in the first pixel of each bin's image."""

    bin: tl.tensor
    entries: Entries
    valid: tl.tensor
    channel: tl.tensor
    mask: tl.tensor
    origin: tl.tensor


class Maps(NamedTuple):
    channels: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def own_tile(
    table: tl.tensor, count: tl.int32, maps: Maps, BINS: tl.constexpr, CHANNELS: tl.constexpr
) -> Tile:
    """The tile's axes are runs of 32 channels, bins, and the channels of a run.

    Triton deals out threads from the last axis, so a thread has the same bin in every run, and works out
    its samples once for all of them.
    """
    tiles = (count + BINS - 1) // BINS
    bin = tl.program_id(0) % tiles * BINS + tl.arange(0, BINS)[None, :, None]
    RUN: tl.constexpr = min(CHANNELS, 32)
    channel = tl.arange(0, CHANNELS // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    channel += tl.program_id(0) // tiles * CHANNELS
    entries = Entries(table + bin, bin < count, count.to(tl.int64))
    image = read(entries, 0).to(tl.int32)
    origin = (image * maps.height * maps.width).to(tl.int64) * maps.channels + channel
    return Tile(bin, entries, image >= 0, channel, entries.real & (channel < maps.channels), origin)


@triton.jit
def most_steps(down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Return the trip counts of a tile's loops over rows and columns, given those of its bins."""
    return tl.max(tl.where(across > 0, down, 0)), tl.max(tl.where(down > 0, across, 0))


@triton.jit
def pixel_offset(row: tl.tensor, column: tl.tensor, maps: Maps) -> tl.tensor:
    return (row * maps.width + column).to(tl.int64) * maps.channels


@triton.jit
def beats(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Tell whether a later value takes the place of a maximum. As in torch, the first NaN does."""
    return ~(value <= best) & (best == best)


@triton.jit
def store_tile(
    output: tl.tensor, values: tl.tensor, tile: Tile, maps: Maps, per_roi: tl.int32, PLANAR: tl.constexpr
) -> None:
    values = tl.where(tile.valid, values, float("nan")).to(output.dtype.element_ty)
    if PLANAR:
        at = (
            (tile.bin // per_roi).to(tl.int64) * maps.channels + tile.channel
        ) * per_roi + tile.bin % per_roi
        # Transposed, so that neighbouring threads have neighbouring bins.
        tl.store(output + at.permute(0, 2, 1), values.permute(0, 2, 1), tile.mask.permute(0, 2, 1))
    else:
        tl.store(output + tile.bin.to(tl.int64) * maps.channels + tile.channel, values, tile.mask)


@triton.jit
def load_tile(grad_output: tl.tensor, tile: Tile, maps: Maps) -> tl.tensor:
    """Load an NHWC gradient. That of a bin which is NaN for its coordinates is left out."""
    at = tile.bin.to(tl.int64) * maps.channels + tile.channel
    return load_widened(grad_output + at, tile.mask & tile.valid)
