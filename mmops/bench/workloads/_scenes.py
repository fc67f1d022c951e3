"""Synthetic point clouds with the size and the density of real ones. A seed fixes the cloud."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Sensor(NamedTuple):
    """A spinning LiDAR. Elevations and azimuths are the first, the last and a count, in degrees."""

    elevations: tuple[float, float, int]
    azimuths: tuple[float, float, int]
    height: float
    sweeps: int


class Scan(NamedTuple):
    """Shuffled points `(N, 4)`: x, y, z, intensity. Boxes `(60, 7)`: x, y, bottom z, dx, dy, dz, yaw."""

    points: Tensor
    boxes: Tensor


SENSORS = {
    # About 19,000 points: the part of a 64-beam scan that KITTI's camera sees.
    "kitti": Sensor((-14.5, 2.0, 42), (-40.0, 40.0, 450), 1.73, 1),
    # About 320,000 points: ten turns of 32 beams from a moving car, as nuScenes' detectors take them.
    "nus": Sensor((-30.7, 10.7, 32), (-180.0, 179.67, 1084), 1.84, 10),
}
_RANGE, _RANGE_NOISE, _TRAVEL_PER_SWEEP = 80.0, 0.02, 0.3
_CAR, _PEDESTRIAN, _CYCLIST = (3.9, 1.6, 1.56), (0.8, 0.6, 1.73), (1.76, 0.6, 1.73)
# In this scene no building hides much of the view, so the scans fill as many voxels as real ones.
_OPEN_STREET = 8


def lidar(kind: str, seed: int = _OPEN_STREET) -> Scan:
    """Scan flat ground with 60 road users and 24 buildings. `SENSORS[kind]` is at the origin."""
    points, boxes = _scan(SENSORS[kind], seed)
    return Scan(torch.tensor(points), torch.tensor(boxes))


def room(count: int, seed: int = 0) -> Tensor:
    """Return `(count, 3)` points, spread evenly over the floor, walls and furniture of an 8 m room."""
    random = np.random.default_rng(seed)
    faces = _faces(np.zeros(3), np.array([8, 8, 2.8]), level=0)
    for _ in range(20):
        corner = np.append(random.uniform(0, 6, 2), 0)
        faces += _faces(corner, random.uniform(0.4, [2, 1.2, 1.6]), level=1)
    corners, sides = np.array(faces).transpose(1, 0, 2)
    areas = sides.prod(1, where=sides > 0)
    face = random.choice(len(faces), count, p=areas / areas.sum())
    points = corners[face] + sides[face] * random.random((count, 3))
    return torch.tensor(random.normal(points, 0.005), dtype=torch.float32)


def _faces(corner: np.ndarray, size: np.ndarray, level: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a corner and the sides of a box's four walls, and of its bottom (`level` 0) or its top (1)."""
    axes = np.eye(3)
    return [
        (corner + end * size * axes[axis], size * (1 - axes[axis]))
        for axis, end in ((0, 0), (0, 1), (1, 0), (1, 1), (2, level))
    ]


@functools.cache
def _scan(sensor: Sensor, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    sizes = np.repeat([_CAR, _PEDESTRIAN, _CYCLIST], [36, 15, 9], 0) * random.uniform(0.9, 1.1, (60, 3))
    objects = _placed(random, random.permutation(sizes), (7, 50), -sensor.height)
    buildings = _placed(random, random.uniform([8, 6, 4], [25, 12, 12], (24, 3)), (30, 60), -sensor.height)
    elevations = np.radians(np.linspace(*sensor.elevations))[:, None]
    sweeps = []
    for sweep in range(sensor.sweeps):
        azimuths = np.radians(np.linspace(*sensor.azimuths) + random.uniform(0, 0.3))
        origin = np.array([-_TRAVEL_PER_SWEEP * sweep, 0, 0])
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = np.tan(elevations)
            reach = np.where(slopes < 0, -sensor.height / slopes, math.inf).repeat(len(azimuths), 1)
            for box in np.concatenate([objects, buildings]):
                _shorten_beams(reach, slopes, azimuths, box[:3] - origin, box[3:6], box[6])
        ranges = random.normal(reach / np.cos(elevations), _RANGE_NOISE)
        beam, step = np.nonzero(ranges < _RANGE)
        directions = np.column_stack([np.cos(azimuths[step]), np.sin(azimuths[step]), slopes[beam]])
        sweeps.append(origin + directions * np.cos(elevations[beam]) * ranges[beam, step, None])
    points = random.permutation(np.concatenate(sweeps))
    return np.column_stack([points, random.random(len(points))]).astype("f4"), objects.astype("f4")


def _placed(
    random: np.random.Generator, sizes: np.ndarray, distances: tuple[float, float], ground: float
) -> np.ndarray:
    bearing, yaw = random.uniform(-math.pi, math.pi, (2, len(sizes)))
    position = random.uniform(*distances, len(sizes)) * np.exp(1j * bearing)
    return np.column_stack([position.real, position.imag, np.full(len(sizes), ground), sizes, yaw])


def _shorten_beams(
    reach: np.ndarray,
    slopes: np.ndarray,
    azimuths: np.ndarray,
    base: np.ndarray,
    size: np.ndarray,
    yaw: float,
) -> None:
    """Stop at a box the beams that meet it. `reach` is along the ground, by elevation and azimuth."""
    centre = complex(base[0], base[1]) * np.exp(-1j * yaw)
    half = np.array([[-0.5], [0.5]])
    along = np.sort((centre.real + half * size[0]) / np.cos(azimuths - yaw), 0)
    across = np.sort((centre.imag + half * size[1]) / np.sin(azimuths - yaw), 0)
    enters, leaves = np.maximum(along[0], across[0]), np.minimum(along[1], across[1])
    crossing = np.flatnonzero((enters > 0) & (enters < leaves))
    upward = np.sort((base[2] + np.array([0, size[2]])) / slopes, 1)
    hit = np.maximum(enters[crossing], upward[:, :1])
    is_hit = hit < np.minimum(np.minimum(leaves[crossing], upward[:, 1:]), reach[:, crossing])
    reach[:, crossing] = np.where(is_hit, hit, reach[:, crossing])
