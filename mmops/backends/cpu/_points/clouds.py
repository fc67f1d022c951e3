"""Clouds as kernels read them, whether they came as a batch or as a stack."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, as_array
from mmops.backends.cpu._simd import Vector

Point = tuple[float, float, float]


class Clouds(NamedTuple):
    """All points end to end, in a row for each axis; and where each cloud starts, and the last ends."""

    xyz: Array
    bounds: Array


def as_clouds(points: Tensor, dtype: torch.dtype, counts: Tensor | None = None) -> Clouds:
    """Copy `(B, N, 3)`, or `(N, 3)` with the counts of its clouds. They may have any strides."""
    array = as_array(points if points.dtype is dtype else points.to(dtype))
    axes = (2, 0, 1) if counts is None else (1, 0)
    return Clouds(array.transpose(axes).copy().ravel(), bounds_of(array.shape, counts))


def bounds_of(shape: tuple[int, ...], counts: Tensor | None) -> Array:
    if counts is None:
        return np.arange(0, (shape[0] + 1) * shape[1], shape[1])
    # The op has checked the counts, but a graph may call its backward with any.
    return np.concatenate([[0], as_array(counts).clip(0, shape[0])]).cumsum().clip(0, shape[0])


def largest_of(clouds: Clouds) -> int:
    return int((clouds.bounds[1:] - clouds.bounds[:-1]).max())


@step
def within(index: int, points: int) -> int:
    """Keep an index inside its cloud. The op has checked it, but it may have changed since."""
    return int(min(np.uintp(index), np.uintp(points - 1)))


@step
def point_at(clouds: Clouds, at: int) -> Point:
    total = len(clouds.xyz) // 3
    return clouds.xyz[at], clouds.xyz[total + at], clouds.xyz[2 * total + at]


@step
def is_finite(point: Point) -> bool:
    return (abs(point[0]) < math.inf) & (abs(point[1]) < math.inf) & (abs(point[2]) < math.inf)


@step
def squared_length(x: Vector, y: Vector, z: Vector) -> Vector:
    """Round as `reference` does, with no fused multiply-add, so that both see the same ties."""
    return x * x + y * y + z * z
