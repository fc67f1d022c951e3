"""Sparse convolution with gather, product and sum in one pass.

A task owns a tile of output rows, which stays in its core's cache while the taps are added in order. The
features' gradient is the same product along `targets`. The weight's is summed over fixed runs of rows. So
the bits depend neither on timing nor on the number of threads.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, empty, flat
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._sparse import narrow
from mmops.backends.cpu._sparse.pairs import Pairs, Sizes, list_pairs
from mmops.backends.cpu._sparse.partials import TASKS, summed
from mmops.backends.cpu._sparse.products import SPARE_PAIRS, add_outer_products, add_products, panel_widths

# A tile's input and output rows together, sized for a second-level cache.
_TILE_BYTES = 192 << 10
_LEAST_TILE = 128
# The rows that one pass over the weight's gradient reads, sized for a first-level cache.
_PASS_BYTES = 28 << 10
_LEAST_PASS = 32
# The weights of the taps that one task differentiates, and all partial gradients together.
_TASK_WEIGHT_BYTES = 112 << 10
_PARTIAL_BYTES = 16 << 20
_WORK_PER_ENTRY = 16  # What reading an entry of a table costs, in multiply-adds.


@kernel
def _convolve(queue: Array, output: Array, features: Array, panels: Array, sources: Array, s: Sizes) -> None:
    pairs = Pairs(indices(s.tile + SPARE_PAIRS), indices(s.tile + SPARE_PAIRS))
    first = take(queue) * s.tile
    while first < s.out_rows:
        end = min(first + s.tile, s.out_rows)
        clear(output[first * s.width : end * s.width])
        for tap in range(s.taps):
            count, has_strays = list_pairs(pairs, features, sources, s, tap, first, end)
            add_products(output, features, panels[tap * s.depth * s.width :], pairs, count, s)
            for row in range(first, end if has_strays else 0):
                for at in range(s.width if sources[tap * s.out_rows + row] >= s.in_rows else 0):
                    output[row * s.width + at] = math.nan
        first = take(queue) * s.tile


@kernel
def _differentiate_weight(
    queue: Array,
    partials: Array,
    features: Array,
    grad_output: Array,
    sources: Array,
    s: Sizes,
    runs: int,
    groups: int,
    pairs_per_pass: int,
) -> None:
    """A task takes one of `runs` of the rows and one of `groups` of the taps."""
    pairs, size = Pairs(indices(s.tile + SPARE_PAIRS), indices(s.tile + SPARE_PAIRS)), s.depth * s.width
    task = take(queue)
    while task < runs * groups:
        run, group = task // groups, task % groups
        first_tap, end_tap = group * s.taps // groups, (group + 1) * s.taps // groups
        sums, end_row = partials[run * s.taps * size :], (run + 1) * s.out_rows // runs
        clear(sums[first_tap * size : end_tap * size])
        for row in range(run * s.out_rows // runs, end_row, s.tile):
            for tap in range(first_tap, end_tap):
                count, _ = list_pairs(pairs, features, sources, s, tap, row, min(row + s.tile, end_row))
                passes = (count + pairs_per_pass - 1) // pairs_per_pass
                for turn in range(passes):
                    first, end = turn * count // passes, (turn + 1) * count // passes
                    some = Pairs(pairs.inputs[first:end], pairs.outputs[first:end])
                    add_outer_products(sums[tap * size :], features, grad_output, some, s)
        task = take(queue)


def _in_whole_vectors(tensor: Tensor) -> Tensor:
    """Pad the last axis with zeros."""
    missing = -tensor.shape[-1] % LANES
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def _without_padding(tensor: Tensor, channels: int) -> Tensor:
    return tensor if tensor.shape[-1] == channels else tensor[..., :channels].clone()


def _plan(features: Tensor, sources: Tensor, width: int) -> tuple[Sizes, int]:
    """Return the sizes and the number of threads. About one tap in eight is linked in a thin scan."""
    (in_rows, depth), (taps, out_rows) = features.shape, sources.shape
    tile = max(_TILE_BYTES // ((depth + width) * features.itemsize), _LEAST_TILE)
    threads = thread_count(sources.numel() * (_WORK_PER_ENTRY + depth * width / 8))
    panel = max(each for each in panel_widths(8 * features.itemsize) if width % each == 0)
    return Sizes(taps, in_rows, out_rows, depth, width, tile, panel), threads


def _product(features: Tensor, weight: Tensor, sources: Tensor) -> Tensor:
    padded = _in_whole_vectors(weight)
    sizes, threads = _plan(features, sources, padded.shape[2])
    panels = padded.unflatten(2, (-1, sizes.panel)).transpose(1, 2).contiguous()
    tasks = -(-sizes.out_rows // (sizes.tile * threads)) * threads
    sizes = sizes._replace(tile=-(-sizes.out_rows // tasks))
    output = empty((sizes.out_rows, sizes.width), features.dtype)
    run_tasks(_convolve, threads, flat(output), flat(features), flat(panels), flat(sources), sizes)
    return _without_padding(output, weight.shape[2])


def _weight_gradient(grad_output: Tensor, features: Tensor, sources: Tensor) -> Tensor:
    upstream = _in_whole_vectors(grad_output)
    sizes, threads = _plan(features, sources, upstream.shape[1])
    weight_bytes = sizes.taps * sizes.depth * sizes.width * features.itemsize
    groups = min(-(-weight_bytes // _TASK_WEIGHT_BYTES), sizes.taps)
    runs = max(min(sizes.out_rows // sizes.tile, _PARTIAL_BYTES // weight_bytes, -(-TASKS // groups)), 1)
    pairs_per_pass = max(_PASS_BYTES // ((sizes.depth + sizes.width) * features.itemsize), _LEAST_PASS)
    partials = empty((runs, sizes.taps, sizes.depth, sizes.width), features.dtype)
    arrays = flat(partials), flat(features), flat(upstream), flat(sources)
    run_tasks(_differentiate_weight, threads, *arrays, sizes, runs, groups, pairs_per_pass)
    return _without_padding(summed(partials), grad_output.shape[1])


@backend.kernel("sparse_convolution", dtypes=WIDE_DTYPES)
def sparse_convolution(features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return (narrow.convolve if narrow.takes(weight) else _product)(features, weight, sources)


@sparse_convolution.backward(deterministic=True)
def sparse_convolution_backward(
    grad_output: Tensor,
    features: Tensor,
    weight: Tensor,
    sources: Tensor,
    targets: Tensor,
    needs_grad: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    if all(needs_grad) and narrow.takes(weight):
        return narrow.differentiate(grad_output, features, weight, targets)
    return (
        _product(grad_output, weight.transpose(1, 2), targets) if needs_grad[0] else None,
        _weight_gradient(grad_output, features, sources) if needs_grad[1] else None,
    )
