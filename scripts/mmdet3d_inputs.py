"""Made-up batches for MMDetection3D's models, in the form that a config's dataset and pipeline give them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmdet3d.structures import Det3DDataSample, PointData, get_box_type
from mmengine import Config
from mmengine.structures import InstanceData

_POINTS_PER_BOX, _BACKGROUND_POINTS = 192, 448
# Bottom centre, sides and yaw: a car, a cyclist and a pedestrian, which also pass for furniture.
_BOXES = torch.tensor(
    [
        [5.0, 2.0, -1.75, 3.9, 1.6, 1.56, 0.05],
        [3.0, -2.5, -1.5, 1.76, 0.6, 1.73, 1.5],
        [7.0, -1.5, -1.5, 0.8, 0.6, 1.73, -0.1],
    ]
)


def dataset_of(config: Config) -> Any:
    """Return the config of the training set, from inside any wrappers."""
    dataset = config.train_dataloader.dataset
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def batch(config: Config, count: int, training: bool) -> dict[str, Any]:
    """Return `count` scenes of three objects, annotated for detection and for segmentation."""
    dataset = dataset_of(config)
    columns = _point_columns(dataset.pipeline, training)
    points = [_cloud(columns) for _ in range(count)]
    return {"inputs": {"points": points}, "data_samples": [_annotations(dataset) for _ in range(count)]}


def _point_columns(pipeline: list[Any], training: bool) -> int:
    columns = 3
    for step in pipeline:
        if step["type"] in ("LoadPointsFromFile", "LoadPointsFromMultiSweeps"):
            used = step.get("use_dim", 4)
            columns = (used if isinstance(used, int) else len(used)) + step.get("shift_height", False)
        elif training and step.get("use_normalized_coord"):  # In prediction, the model appends these itself.
            columns += 3
    return columns


def _cloud(columns: int) -> torch.Tensor:
    """Return points in each box in turn, and then on the ground."""
    local = (torch.rand(len(_BOXES), _POINTS_PER_BOX, 3) - torch.tensor([0.5, 0.5, 0])) * _BOXES[:, None, 3:6]
    turned = torch.complex(local[..., 0], local[..., 1]) * torch.polar(torch.ones(1), _BOXES[:, 6:])
    objects = torch.stack([turned.real, turned.imag, local[..., 2]], dim=2) + _BOXES[:, None, :3]
    ground = torch.rand(_BACKGROUND_POINTS, 3) * torch.tensor([8, 8, 0.1]) + torch.tensor([0.5, -4, -1.9])
    xyz = torch.cat([objects.flatten(0, 1), ground])
    return torch.cat([xyz, torch.rand(len(xyz), columns - 3)], dim=1)


def _annotations(dataset: Any) -> Det3DDataSample:
    box_type, box_mode = get_box_type(dataset.get("box_type_3d", "LiDAR"))
    classes = len(dataset.get("metainfo", {}).get("classes", [None]))
    labels = torch.tensor([2, 1, 0]).clamp(max=classes - 1)
    boxes, with_yaw = _BOXES.clone(), dataset.type != "ScanNetDataset"
    if dataset.type == "NuScenesDataset":
        boxes = torch.cat([boxes, torch.ones(len(boxes), 2)], dim=1)  # Velocities.
    if not with_yaw:
        boxes[1, 3:5], boxes[:, 6] = _BOXES[1, [4, 3]], 0

    sample = Det3DDataSample(metainfo={"box_type_3d": box_type, "box_mode_3d": box_mode, "sample_idx": 0})
    sample.gt_instances_3d = InstanceData(
        bboxes_3d=box_type(boxes, box_dim=boxes.shape[1], with_yaw=with_yaw), labels_3d=labels
    )
    sample.gt_instances = InstanceData()
    counts = [*[_POINTS_PER_BOX] * len(boxes), _BACKGROUND_POINTS]
    instances = torch.from_numpy(np.repeat(range(len(counts)), counts)).long()
    # To a detector, the class after the last is the background.
    background = 0 if "Seg" in dataset.type or "Semantic" in dataset.type else classes
    semantic = torch.cat([labels, torch.tensor([background])])[instances]
    sample.gt_pts_seg = PointData(pts_semantic_mask=semantic, pts_instance_mask=instances)
    return sample
