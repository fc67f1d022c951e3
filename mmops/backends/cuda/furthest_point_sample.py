"""Furthest point sampling, a cloud to a program. A small one stays in registers; a large one is streamed."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.clouds import NO_POINT, load_points, squared_length
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import FLOATS, block_for, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("furthest_point_sample", dtypes=FLOATS)
def furthest_point_sample(points: Tensor, count: int) -> Tensor:
    (clouds, size, _), (largest, _, warps) = points.shape, TILE_SIZES["furthest_in_registers"]
    if size > largest:
        return furthest_point_sample_with_features.function(points.transpose(1, 2).contiguous(), count)
    samples, block = (
        points.new_zeros(clouds, count, dtype=torch.int32),
        block_for(size, largest, largest // 8),
    )
    if count > 1:
        _sample_in_registers[clouds](
            samples, points, size, count, block, num_warps=-(-warps * block // largest)
        )
    return samples


@backend.kernel("furthest_point_sample_with_features", dtypes=FLOATS)
def furthest_point_sample_with_features(features: Tensor, count: int) -> Tensor:
    return _streamed(features, features.isfinite().all(1), count, is_matrix=False)


@backend.kernel("furthest_point_sample_with_dist", dtypes=FLOATS)
def furthest_point_sample_with_dist(distances: Tensor, count: int) -> Tensor:
    return _streamed(distances, ~distances.diagonal(dim1=1, dim2=2).isnan(), count, is_matrix=True)


def _streamed(input: Tensor, eligible: Tensor, count: int, is_matrix: bool) -> Tensor:
    (clouds, rows, size), (block, _, warps) = input.shape, TILE_SIZES["furthest_streamed"]
    samples = input.new_zeros(clouds, count, dtype=torch.int32)
    nearest = input.new_zeros(clouds, size).masked_fill_(eligible, math.inf)
    if count > 1:
        options = is_matrix, rows == 3 and not is_matrix, block
        _sample_streamed[clouds](samples, input, nearest, rows, size, count, *options, num_warps=warps)
    return samples


@triton.jit
def _furthest(distances: tl.tensor, points: tl.tensor) -> tl.tensor:
    largest = tl.max(distances)
    return tl.where(largest > 0, tl.min(tl.where(distances == largest, points, NO_POINT)), 0)


@kernel
def _sample_in_registers(
    samples: tl.tensor, xyz: tl.tensor, size: tl.int32, count: tl.int32, BLOCK: tl.constexpr
) -> None:
    cloud, points = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    xyz += cloud * size * 3
    x, y, z = load_points(xyz, points, points < size)
    nearest = tl.where(is_finite(x) & is_finite(y) & is_finite(z), float("inf"), 0.0).to(x.dtype)
    sample = tl.full((), 0, tl.int32)
    for number in range(1, tl.minimum(count, size)):
        own = xyz + sample * 3
        squares = squared_length(x - tl.load(own), y - tl.load(own + 1), z - tl.load(own + 2))
        nearest = tl.where(squares < nearest, squares, nearest)
        sample = _furthest(nearest, points)
        tl.store(samples + cloud * count + number, sample)


@triton.jit
def _squares_along(row: tl.tensor, sample: tl.tensor, points: tl.tensor, mask: tl.tensor) -> tl.tensor:
    differences = tl.load(row + points, mask, 0.0) - tl.load(row + sample)
    return differences * differences


@kernel
def _sample_streamed(
    samples: tl.tensor,
    input: tl.tensor,
    nearest: tl.tensor,
    rows: tl.int32,
    size: tl.int32,
    count: tl.int32,
    IS_MATRIX: tl.constexpr,
    IS_XYZ: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A cloud of `input` is `rows` channels, or a matrix. Each lane keeps its own furthest point."""
    cloud, pitch = tl.program_id(0).to(tl.int64), size.to(tl.int64)
    input += cloud * rows * size
    nearest += cloud * size
    sample = tl.full((), 0, tl.int32)
    for number in range(1, tl.minimum(count, size)):
        largest, furthest = tl.zeros((BLOCK,), nearest.dtype.element_ty), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, size, BLOCK):
            points = start + tl.arange(0, BLOCK)
            mask = points < size
            if IS_MATRIX:
                distances = tl.load(input + sample * pitch + points, mask, 0.0)
            else:
                distances = _squares_along(input, sample, points, mask)
                if IS_XYZ:
                    distances += _squares_along(input + pitch, sample, points, mask)
                    distances += _squares_along(input + 2 * pitch, sample, points, mask)
                else:
                    for row in range(1, rows):
                        distances += _squares_along(input + row * pitch, sample, points, mask)
            before = tl.load(nearest + points, mask, 0.0)
            tl.store(nearest + points, distances, mask & (distances < before))
            distances = tl.where(distances < before, distances, before)
            furthest = tl.where(distances > largest, points, furthest)
            largest = tl.maximum(distances, largest)
        sample = _furthest(largest, furthest)
        tl.store(samples + cloud * count + number, sample)
        tl.debug_barrier()  # Another thread may read what this one stored.
