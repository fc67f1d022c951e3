"""Build MMDetection3D's own configs on a small grid and few points, with no download."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from scripts import mmdet_models  # It puts mmops in mmcv's place, so it comes first.

# isort: split
from mmdet3d.registry import MODELS

CONFIGS = Path(importlib.util.find_spec("mmdet3d").origin).with_name(".mim") / "configs"

# A small grid is a square of at least this side, in metres, in front of the sensor.
_SIDE = 9.5
_COARSEST_STRIDE = 64
_FEWER_POINTS = 8
_POINT_COUNTS = {
    *["num_points", "num_point", "num_proposal", "num_keypoints", "num_sampled_points", "num_sampled_seed"],
    "fps_sample_range_lists",
}
# The most that each setting may be, beside those of MMDetection's small models.
_LIMITS = {"score_threshold": 0.0, "max_objs": 8}


def load_config(name: str | Path) -> Config:
    return Config.fromfile(CONFIGS / name, import_custom_modules=False)


def small_model(config: Config) -> Any:
    """Return a config's model with a small grid, few points and few boxes. The layers stay as they are."""
    layer = config.model.get("data_preprocessor", {}).get("voxel_layer") or config.model
    model = mmdet_models.without_downloads(config.model)
    model = _shrunk(model, layer.get("voxel_size", [None])[0])
    return mmdet_models.made_small(model, keep=_POINT_COUNTS)


def build(model: Any) -> torch.nn.Module:
    return mmdet_models.build(model, MODELS)


def _shrunk(config: Any, voxel_side: float | None) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(_shrunk(each, voxel_side) for each in config)
    if not isinstance(config, dict):
        return config
    return type(config)({key: _shrunk_setting(key, value, voxel_side) for key, value in config.items()})


def _shrunk_setting(key: str, value: Any, voxel_side: float | None) -> Any:
    if key in _POINT_COUNTS:
        return _fewer(value)
    if key in _LIMITS and value is not None:
        return min(value, _LIMITS[key])
    if key in ("pos_distance_thr", "neg_distance_thr"):  # Some of the few proposals must match a box.
        return max(value, 1.0)
    if key == "block_size":  # A segmentor predicts a window at a time, and these cover a scene in a few.
        return _SIDE
    if key == "n_voxels":  # Those that images are projected to.
        return [min(count, 16) for count in value]
    if not isinstance(value, list | tuple) or not value:
        return _shrunk(value, voxel_side)
    if voxel_side is None:
        is_polar_grid = key in ("grid_shape", "grid_size")
        return [32, 32, value[2]] if is_polar_grid else _shrunk(value, voxel_side)

    cells = math.ceil(_SIDE / voxel_side / _COARSEST_STRIDE) * _COARSEST_STRIDE
    side = cells * voxel_side

    def cropped(bounds: list[float]) -> list[float]:
        return [0.0, -side / 2, bounds[2], side, side / 2, bounds[5]]

    crops = {
        "point_cloud_range": lambda: cropped(value),
        "ranges": lambda: [cropped(each) for each in value],
        "pc_range": lambda: [0.0, -side / 2],
        "output_shape": lambda: [cells, cells],
        "sparse_shape": lambda: [value[0], cells, cells],
        "grid_size": lambda: [cells, cells, value[2]],
    }
    return crops[key]() if key in crops else _shrunk(value, voxel_side)


def _fewer(count: Any) -> Any:
    if isinstance(count, list | tuple):
        return type(count)(map(_fewer, count))
    return count if count is None else max(count // _FEWER_POINTS, min(count, 4))
