"""Build MMDetection's own configs with no download, and step them on made-up images."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from mmengine import Config, DefaultScope, MessageHub, MMLogger, Registry
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import CheckpointLoader
from mmengine.structures import InstanceData, PixelData

import mmops
import mmops.compat

mmops.compat.install()
os.environ["HF_HUB_OFFLINE"] = "1"

from mmdet.registry import MODELS  # noqa: E402
from mmdet.structures import DetDataSample, ReIDDataSample, TrackDataSample  # noqa: E402
from mmdet.structures.mask import BitmapMasks  # noqa: E402

PACKAGED = Path(importlib.util.find_spec("mmdet").origin).with_name(".mim")
CONFIGS = PACKAGED / "configs"

# The most that each setting of a small model may be.
_LIMITS = {
    **dict.fromkeys(["nms_pre", "nms_post", "num", "max_num", "topk_candidates"], 16),
    **dict.fromkeys(["max_per_img", "max_per_image", "num_proposals"], 8),
    **dict.fromkeys(["num_queries", "num_dn_queries"], 20),
    "num_points": 196,
    # An untrained model is sure of nothing, and NMS must still be given boxes.
    **dict.fromkeys(["score_thr", "filter_thr"], 0.0),
    "min_bbox_size": -1,
}
_BOXES = torch.tensor([[0.1, 0.15, 0.9, 0.8], [0.5, 0.05, 0.95, 0.55], [0.05, 0.55, 0.4, 0.95]])


def load_config(name: str | Path) -> Config:
    return Config.fromfile(CONFIGS / name, import_custom_modules=False)


def without_downloads(config: Any) -> Any:
    """Return a model's config with no pretrained weights."""
    if isinstance(config, list | tuple):
        return type(config)(map(without_downloads, config))
    if not isinstance(config, dict):
        return config
    result = type(config)({key: without_downloads(value) for key, value in config.items()})
    for key, value in config.items():
        if key == "pretrained":
            result[key] = False if isinstance(value, bool) else None  # timm takes a flag, the others a path.
        elif key in ("checkpoint", "teacher_ckpt") or (key == "init_cfg" and "checkpoint" in repr(value)):
            result[key] = None
        elif key == "teacher_config":
            result[key] = Config({"model": without_downloads(load_config(PACKAGED / value).model)})
    return result


def made_small(config: Any, keep: Collection[str] = ()) -> Any:
    """Return a model's config with few boxes, queries and points. Layers and the keys in `keep` stay."""
    if isinstance(config, list | tuple):
        return type(config)(made_small(each, keep) for each in config)
    if not isinstance(config, dict):
        return config
    result = type(config)({key: made_small(value, keep) for key, value in config.items()})
    for key, value in config.items():
        if key in _LIMITS and key not in keep and isinstance(value, int | float):
            result[key] = min(value, _LIMITS[key])
        elif key == "batch_augments":  # They pad or resize to the size of real images.
            result[key] = None
    return result


@contextlib.contextmanager
def as_in_a_runner(scope: str = "mmdet") -> Iterator[None]:
    """Give models what they expect of a Runner. A call that no tuned kernel serves raises."""
    MMLogger.get_current_instance().setLevel("ERROR")
    MessageHub.get_current_instance().update_info_dict({"epoch": 0, "iter": 0})
    previous = mmops.set_fallback("error")
    try:
        with DefaultScope.overwrite_default_scope(scope):
            yield
    finally:
        mmops.set_fallback(previous)


@contextlib.contextmanager
def recycled_random_weights() -> Iterator[None]:
    """Fill weights from a pool of random numbers, since drawing them takes longer than a step."""
    size = 1 << 20
    uniform, normal = torch.rand(2 * size), torch.randn(2 * size)

    def fill(tensor: torch.Tensor, pool: torch.Tensor, low: float, scale: float) -> torch.Tensor:
        start = int(torch.randint(size, ()))
        values = pool[start : start + min(size, tensor.numel())] * scale + low
        for piece in tensor.detach().view(-1).split(size):
            piece.copy_(values[: len(piece)])
        return tensor

    with mock.patch.multiple(
        torch.Tensor,
        uniform_=lambda tensor, low=0.0, high=1.0, generator=None: fill(tensor, uniform, low, high - low),
        normal_=lambda tensor, mean=0.0, std=1.0, generator=None: fill(tensor, normal, mean, std),
    ):
        yield


def build(config: Any, registry: Registry = MODELS) -> torch.nn.Module:
    torch.manual_seed(0)
    np.random.seed(0)
    refusal = RuntimeError("the config still names pretrained weights")
    with (
        recycled_random_weights(),
        mock.patch.object(CheckpointLoader, "load_checkpoint", side_effect=refusal),
    ):
        model = registry.build(config)
        model.init_weights()
    for layer in model.modules():
        if type(layer).__name__ == "TridentConv":  # It leaves its weight uninitialised, for a checkpoint.
            torch.nn.init.kaiming_uniform_(layer.weight)
    # torch's SyncBatchNorm refuses the CPU. A Runner in one process does the same.
    return revert_sync_batchnorm(model)


def train_step(model: torch.nn.Module, data: dict[str, Any]) -> None:
    """Run forward and backward, and raise unless the losses and all gradients are finite."""
    if type(model).__name__ == "RTMDet" and not hasattr(model.bbox_head, "loss_mask"):
        for sample in data["data_samples"]:  # Its assigner takes any masks that it finds for tensors.
            del sample.gt_instances.masks
    model.train()
    model.zero_grad()
    total, losses = model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))
    total.backward()
    gradients = {name: p.grad.sum() for name, p in model.named_parameters() if p.grad is not None}
    wrong = [name for name, value in {**losses, **gradients}.items() if not value.isfinite()]
    if wrong:
        raise FloatingPointError(f"not finite: {', '.join(wrong[:5])}")


def predict(model: torch.nn.Module, data: dict[str, Any]) -> list[Any]:
    model.eval()
    with torch.no_grad():
        return model.test_step(data)


def images(count: int, height: int, width: int) -> dict[str, Any]:
    """Return a batch of noise, annotated with all that any detector asks for."""
    return {
        "inputs": [torch.randint(256, (3, height, width), dtype=torch.uint8) for _ in range(count)],
        "data_samples": [_annotations(height, width) for _ in range(count)],
    }


def video(frames: int, height: int, width: int) -> dict[str, Any]:
    """Return a batch of one video, for trackers."""
    batch, sample = images(frames, height, width), TrackDataSample()
    for index, frame in enumerate(batch["data_samples"]):
        frame.set_metainfo({"frame_id": index, "ori_video_length": frames})
    sample.video_data_samples = batch["data_samples"]
    sample.set_metainfo({"key_frames_inds": [0], "ref_frames_inds": list(range(1, frames))})
    return {"inputs": [torch.stack(batch["inputs"])], "data_samples": [sample]}


def people(height: int, width: int) -> dict[str, Any]:
    """Return two crops each of two people, for re-identification."""
    samples = [ReIDDataSample().set_gt_label(person) for person in (0, 0, 1, 1)]
    return {"inputs": images(len(samples), height, width)["inputs"], "data_samples": samples}


def _annotations(height: int, width: int) -> DetDataSample:
    boxes = (_BOXES * torch.tensor([width, height, width, height])).round()
    masks = np.zeros((len(boxes), height, width), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist(), strict=True):
        mask[y1:y2, x1:x2] = 1
    sample = DetDataSample(
        metainfo={
            "img_id": 0,
            "img_shape": (height, width),
            "ori_shape": (height, width),
            "scale_factor": (1.0, 1.0),
            "flip": False,
            "flip_direction": None,
            "border": np.array([0, height, 0, width]),
            "homography_matrix": np.eye(3, dtype=np.float32),
        }
    )
    sample.gt_instances = InstanceData(
        bboxes=boxes,
        labels=torch.zeros(len(boxes), dtype=torch.int64),
        masks=BitmapMasks(masks, height, width),
        instances_ids=torch.arange(len(boxes)),
    )
    sample.ignored_instances = sample.gt_instances[:0]
    sample.gt_sem_seg = PixelData(sem_seg=torch.from_numpy(masks[:1].copy()))
    return sample
