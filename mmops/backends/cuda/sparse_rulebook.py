"""Neighbour lists by binary search in sorted keys, which number the cells in row-major order.

A submanifold layer never waits for the device: a site that is outside the grid or repeated gets sources past
the last row, and so a row of NaN. Other layers wait once, for the number of output sites, and so can raise.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops._sites import check_sites
from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.launch import blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

# The kernels read a layer's options from a table with a row for each axis, so that one binary serves all.
_IN_SIZE, _OUT_SIZE, _KERNEL, _STRIDE, _PADDING, _DILATION, _TAP_STEP, _FIELDS = map(tl.constexpr, range(8))


@backend.kernel("sparse_rulebook")
def sparse_rulebook(
    indices: Tensor,
    batch_size: int,
    in_shape: list[int],
    out_shape: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, columns), (block, _, warps) = indices.shape, TILE_SIZES["sparse_rulebook"]
    taps, programs, transposed = math.prod(kernel_size), blocks(rows, block), int(kind == "transposed")
    # With no dilation, only every `stride`-th tap of a site can land on the output grid.
    tap_steps = [1 if transposed or gap > 1 else step for step, gap in zip(stride, dilation, strict=True)]
    axes = list(zip(in_shape, out_shape, kernel_size, stride, padding, dilation, tap_steps, strict=True))
    geometry = torch.tensor(axes, dtype=torch.int32).to(indices.device, non_blocking=True)
    no_key = batch_size * max(math.prod(in_shape), math.prod(out_shape))
    sites = indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()
    layer = sites, geometry, rows, columns, no_key

    keys = sites.new_empty(rows, dtype=torch.int32 if no_key < 2**31 else torch.int64)
    _number[programs](keys, *layer, batch_size, block, num_warps=warps)
    keys, order = keys.sort(stable=True)
    if kind == "submanifold":
        out_keys, out_sites = keys, sites.clone()
    else:
        slots = math.prod(map(blocks, kernel_size, tap_steps))
        reached = keys.new_empty(slots * rows)
        _list_reached[programs * slots](reached, keys, order, *layer, transposed, block, num_warps=warps)
        reached = reached.sort().values
        counts = _is_new(reached, no_key).cumsum(0)
        count, valid_rows = torch.stack([counts[-1], _is_new(keys, no_key).sum()]).tolist()
        if valid_rows < rows:
            check_sites(indices, batch_size, in_shape)
        out_keys, out_sites = keys.new_empty(count), sites.new_empty(count, columns)
        arguments = out_keys, out_sites, reached, counts, geometry, len(reached), columns
        _compact[blocks(len(reached), block)](*arguments, block, num_warps=warps)

    sources, targets = sites.new_full((taps, len(out_keys)), -1), sites.new_empty(taps, rows)
    tables = sources, targets, out_keys, len(out_keys), len(out_keys).bit_length(), int(kind == "submanifold")
    _link[programs * taps](keys, order, *tables, *layer, transposed, block, num_warps=warps)
    return out_sites, sources, targets


def _is_new(keys: Tensor, no_key: int) -> Tensor:
    """Tell which sorted keys are valid and the first of their value."""
    is_new = keys != no_key
    is_new[1:] &= keys[1:] != keys[:-1]
    return is_new


@kernel
def _number(
    keys: tl.tensor,
    sites: tl.tensor,
    geometry: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    no_key: tl.int64,
    batch_size: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sample = tl.load(sites + row * columns, row < rows, other=0)
    key, is_inside = sample.to(tl.int64), (sample >= 0) & (sample < batch_size)
    column = 1
    while column < columns:
        size = tl.load(geometry + (column - 1) * _FIELDS + _IN_SIZE)
        position = tl.load(sites + row * columns + column, row < rows, other=0)
        key, is_inside = key * size + position, is_inside & (position >= 0) & (position < size)
        column += 1
    tl.store(keys + row, tl.where(is_inside, key, no_key), row < rows)


@triton.jit
def _own_inputs(
    keys: tl.tensor, order: tl.tensor, rows: tl.int32, no_key: tl.int64, BLOCK: tl.constexpr
) -> tl.tuple:
    """Return a program's tap and its inputs, by key: their rows, which exist, and which are valid."""
    programs = (rows - 1) // BLOCK + 1
    place = (tl.program_id(0) % programs).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = place < rows
    key, before = tl.load(keys + place, exists, other=0), tl.load(keys + place - 1, exists & (place > 0), -1)
    row = tl.load(order + place, exists, other=0)
    return tl.program_id(0) // programs, row, exists, exists & (key != no_key) & (key != before)


@triton.jit
def _reached(
    site: tl.tensor,
    is_valid: tl.tensor,
    number: tl.int32,
    geometry: tl.tensor,
    columns: tl.int32,
    transposed: tl.int32,
    BY_SLOT: tl.constexpr,
) -> tl.tuple:
    """Return the key of the output that each site reaches through tap `number`, and whether there is one.

    `BY_SLOT` counts only the taps that `_TAP_STEP` leaves, which differ from site to site.
    """
    key, cells = tl.zeros(site.shape, tl.int64), tl.full((), 1, tl.int64)
    column = columns - 1
    while column > 0:
        axis = geometry + (column - 1) * _FIELDS
        size, stride, padding = tl.load(axis + _KERNEL), tl.load(axis + _STRIDE), tl.load(axis + _PADDING)
        position = tl.load(site + column, is_valid, other=0)
        step = tl.load(axis + _TAP_STEP) if BY_SLOT else 1
        slots = (size - 1) // step + 1
        tap = (position + padding) % step + number % slots * step
        offset, out_size = tap * tl.load(axis + _DILATION) - padding, tl.load(axis + _OUT_SIZE)
        moved = tl.where(transposed != 0, position * stride + offset, position - offset)
        divisor = tl.where(transposed != 0, 1, stride)
        is_valid &= (tap < size) & (moved >= 0) & (moved % divisor == 0) & (moved // divisor < out_size)
        key, cells = key + moved // divisor * cells, cells * out_size
        number, column = number // slots, column - 1
    return key + tl.load(site, is_valid, other=0) * cells, is_valid


@kernel
def _list_reached(
    reached: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sites: tl.tensor,
    geometry: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    no_key: tl.int64,
    transposed: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    slot, row, exists, is_valid = _own_inputs(keys, order, rows, no_key, BLOCK)
    key, is_valid = _reached(sites + row * columns, is_valid, slot, geometry, columns, transposed, True)
    tl.store(reached + slot.to(tl.int64) * rows + row, tl.where(is_valid, key, no_key), exists)


@kernel
def _compact(
    out_keys: tl.tensor,
    out_sites: tl.tensor,
    reached: tl.tensor,
    counts: tl.tensor,
    geometry: tl.tensor,
    length: tl.int64,
    columns: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Write each key at which the running count of distinct ones rises, and its site."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(counts + place - 1, (place < length) & (place > 0), other=0)
    is_new = tl.load(counts + place, place < length, other=0) > row
    key = tl.load(reached + place, is_new, other=0)
    tl.store(out_keys + row, key, is_new)
    column = columns - 1
    while column > 0:
        size = tl.load(geometry + (column - 1) * _FIELDS + _OUT_SIZE)
        tl.store(out_sites + row * columns + column, key % size, is_new)
        key, column = key // size, column - 1
    tl.store(out_sites + row * columns, key, is_new)


@kernel
def _link(
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out_keys: tl.tensor,
    out_rows: tl.int32,
    halvings: tl.int32,
    submanifold: tl.int32,
    sites: tl.tensor,
    geometry: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    no_key: tl.int64,
    transposed: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """A tap links each output at most once, so no two lanes write one entry."""
    tap, row, exists, is_valid = _own_inputs(keys, order, rows, no_key, BLOCK)
    wanted, is_linked = _reached(sites + row * columns, is_valid, tap, geometry, columns, transposed, False)
    wanted, below = wanted.to(out_keys.dtype.element_ty), tl.zeros([BLOCK], tl.int32)
    while halvings > 0:  # Count the keys below the wanted one, a bit at a time.
        halvings -= 1
        more = below + (1 << halvings)
        fits = is_linked & (more <= out_rows)
        below = tl.where(fits & (tl.load(out_keys + more - 1, fits, other=0) < wanted), more, below)
    is_linked &= tl.load(out_keys + below, is_linked & (below < out_rows), other=-1) == wanted
    out_row = tl.where(submanifold != 0, tl.load(order + below, is_linked & (submanifold != 0), 0), below)
    tap_sources = sources + tap.to(tl.int64) * out_rows
    tl.store(targets + tap.to(tl.int64) * rows + row, tl.where(is_linked, out_row, -1), exists)
    tl.store(tap_sources + out_row, row, is_linked)
    tl.store(tap_sources + row, rows, exists & ~is_valid & (submanifold != 0))
