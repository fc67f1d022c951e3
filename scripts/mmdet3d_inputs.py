"""Made-up batches for MMDetection3D's models, in the form that a config's dataset and pipeline give them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mmdet3d.structures import (
    Box3DMode,
    Det3DDataSample,
    LiDARInstance3DBoxes,
    PointData,
    get_box_type,
    points_cam2img,
)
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
_PIXELS, _VIEWS = 128, 2
_INTRINSICS = np.float32([[48, 0, 64, 0], [0, 48, 64, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
# The camera is at the sensor, and looks along x.
_TO_CAMERA = np.float32([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def dataset_of(config: Config) -> Any:
    """Return the config of the training set, from inside any wrappers."""
    dataset = config.train_dataloader.dataset
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def batch(config: Config, count: int, training: bool) -> dict[str, Any]:
    """Return `count` scenes of three objects, annotated for detection and for segmentation."""
    dataset = dataset_of(config)
    steps, inputs = " ".join(step["type"] for step in dataset.pipeline), {}
    samples = [_annotations(dataset) for _ in range(count)]
    if "LoadPointsFromFile" in steps:
        inputs["points"] = [_cloud(_point_columns(dataset.pipeline, training)) for _ in range(count)]
    if "LoadImageFromFile" in steps or "LoadMultiViewImageFromFiles" in steps:
        views = [_VIEWS] if "LoadMultiViewImageFromFiles" in steps else []
        inputs["img"] = [
            torch.randint(256, (*views, 3, _PIXELS, _PIXELS), dtype=torch.uint8) for _ in range(count)
        ]
        for sample in samples:
            _add_camera(sample, dataset, *views)
    return {"inputs": inputs, "data_samples": samples}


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
    if box_mode == Box3DMode.CAM:
        boxes = LiDARInstance3DBoxes(boxes, box_dim=boxes.shape[1]).convert_to(box_mode).tensor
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


def _add_camera(sample: Det3DDataSample, dataset: Any, views: int | None = None) -> None:
    """Add a camera's matrices, and the objects as it sees them."""
    shape, projection = (_PIXELS, _PIXELS), _INTRINSICS @ _TO_CAMERA
    of_each_view = {
        "cam2img": _INTRINSICS[:3, :3] if dataset.type == "NuScenesDataset" else _INTRINSICS,
        "ori_cam2img": _INTRINSICS,
        "lidar2cam": _TO_CAMERA,
        "lidar2img": projection,
        "depth2img": projection[:3, :3],
        "scale_factor": np.ones(2, np.float32),
    }
    sample.set_metainfo({key: [value] * views if views else value for key, value in of_each_view.items()})
    sample.set_metainfo({"img_shape": shape, "ori_shape": shape, "num_views": views, "num_ref_frames": 0})
    sample.set_metainfo({"trans_mat": np.diag(np.float32([0.25, 0.25, 1])), "affine_aug": False})

    seen, objects = LiDARInstance3DBoxes(_BOXES).convert_to(Box3DMode.CAM), sample.gt_instances_3d
    corners = points_cam2img(seen.corners, _INTRINSICS).clamp(0, _PIXELS)
    outlines = torch.cat([corners.amin(1), corners.amax(1)], dim=1)
    sample.gt_instances = InstanceData(bboxes=outlines, labels=objects.labels_3d)
    objects.centers_2d, objects.depths = (
        points_cam2img(seen.gravity_center, _INTRINSICS),
        seen.gravity_center[:, 2],
    )
    if dataset.type == "NuScenesDataset":
        objects.attr_labels = torch.zeros_like(objects.labels_3d)
