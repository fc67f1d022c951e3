"""PAConv's mixing. A program takes a tile of one centre's neighbours, and walks the bank and the channels."""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, kernel
from mmops.backends.cuda._runtime.sums import Sums, add_to, fast_and_exact, largest
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("assign_score_withk", dtypes=FLOATS)
def assign_score_withk(scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor) -> Tensor:
    output = points.new_empty(len(points), points.shape[3], *indices.shape[1:])
    programs, sizes, warps = _grid(scores, points)
    _mix[programs](output, scores, points, centres, indices, *sizes, num_warps=warps)
    return output


@fast_and_exact(assign_score_withk)
def assign_score_withk_backward(
    grad_output: Tensor, scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor, exact: bool
) -> tuple[Tensor, Tensor, Tensor]:
    bound = largest(grad_output) * largest(scores) * indices.numel() if exact else None
    grad_scores, sums = scores.new_empty(scores.shape), Sums((2, *points.shape), points, bound)
    programs, sizes, warps = _grid(scores, points)
    tensors = grad_scores, *sums.tensors, grad_output, scores, points, centres, indices
    _mix_backward[programs](*tensors, points.numel(), *sizes, num_warps=warps)
    grad_points, grad_centres = sums.total()
    return grad_scores, grad_points.to(points.dtype, copy=True), grad_centres.to(points.dtype, copy=True)


def _grid(scores: Tensor, points: Tensor) -> tuple[int, tuple[int, ...], int]:
    (clouds, rows, k, bank), tile = scores.shape, TILE_SIZES["assign_score_withk"]
    sizes = rows, k, bank, points.shape[1], points.shape[3], tile.rows, tile.columns
    return clouds * rows * blocks(k, tile.rows), sizes, tile.warps


@triton.jit
def _own_neighbours(
    indices: tl.tensor, rows: tl.int32, k: tl.int32, size: tl.int32, channels: tl.int32, ROWS: tl.constexpr
) -> tl.tuple:
    """Return a column of neighbours: their places in `indices` and in the output's first channel; their
    own and their centre's row of the features; whether they exist; and whether both indices are in range.
    """
    tiles = tl.cdiv(k, ROWS)
    centre = (tl.program_id(0) // tiles).to(tl.int64)
    neighbour, cloud = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None], centre // rows
    at, live = centre * k + neighbour, neighbour < k
    own, other = tl.load(indices + centre * k), tl.load(indices + at, live, -1)
    valid = (own >= 0) & (own < size) & (other >= 0) & (other < size)
    return at, at + cloud * (channels - 1) * rows * k, cloud * size + other, cloud * size + own, live, valid


@kernel
def _mix(
    output: tl.tensor,
    scores: tl.tensor,
    points: tl.tensor,
    centres: tl.tensor,
    indices: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    bank: tl.int32,
    size: tl.int32,
    channels: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, place, other, own, live, valid = _own_neighbours(indices, rows, k, size, channels, ROWS)
    any_valid = tl.max(valid.to(tl.int32)) > 0
    for first in range(0, channels, COLUMNS):
        channel, sums = first + tl.arange(0, COLUMNS)[None, :], zero_sums((ROWS, COLUMNS), points)
        mask, own_mask = valid & (channel < channels), any_valid & (channel < channels)
        for weight in range(bank):
            differences = load_widened(points + (other * bank + weight) * channels + channel, mask)
            differences -= load_widened(centres + (own * bank + weight) * channels + channel, own_mask)
            sums += differences * load_widened(scores + at * bank + weight, valid)
        tl.store(
            output + place + channel.to(tl.int64) * rows * k,
            tl.where(valid, sums, 0.0),
            live & (channel < channels),
        )


@kernel
def _mix_backward(
    grad_scores: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    grad_output: tl.tensor,
    scores: tl.tensor,
    points: tl.tensor,
    centres: tl.tensor,
    indices: tl.tensor,
    centres_from: tl.int64,
    rows: tl.int32,
    k: tl.int32,
    bank: tl.int32,
    size: tl.int32,
    channels: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sums hold the gradient of `points`, and from `centres_from` on that of `centres`."""
    at, place, other, own, live, valid = _own_neighbours(indices, rows, k, size, channels, ROWS)
    any_valid = tl.max(valid.to(tl.int32)) > 0
    for weight in range(bank):
        score, sums = load_widened(scores + at * bank + weight, valid), zero_sums((ROWS, COLUMNS), points)
        for first in range(0, channels, COLUMNS):
            channel = first + tl.arange(0, COLUMNS)[None, :]
            mask, own_mask = valid & (channel < channels), any_valid & (channel < channels)
            of_other, of_own = (
                (other * bank + weight) * channels + channel,
                (own * bank + weight) * channels + channel,
            )
            upstream = load_widened(grad_output + place + channel.to(tl.int64) * rows * k, mask)
            differences = load_widened(points + of_other, mask) - load_widened(centres + of_own, own_mask)
            sums += tl.where(mask, upstream * differences, 0.0)
            terms = upstream * score
            add_to((floats, integers, scale), of_other, terms, mask)
            add_to(
                (floats, integers, scale), centres_from + of_own, -tl.sum(terms, 0, keep_dims=True), own_mask
            )
        tl.store(grad_scores + at * bank + weight, tl.sum(sums, 1, keep_dims=True), live)
