"""MMRotate's detectors, on tuned kernels alone."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from mmrotate.registry import MODELS
from mmrotate.structures import RotatedBoxes

from scripts import mmdet_models

SIZE = 128
# Each config, the ops that it must reach, and those of them that a gradient passes through.
DETECTORS = {
    "s2anet/s2anet-le135_r50_fpn_1x_dota.py": ["box_iou_rotated deform_conv2d nms_rotated", "deform_conv2d"],
    "r3det/r3det-oc_r50_fpn_1x_dota.py": [
        "box_iou_rotated nms_rotated rotated_feature_align",
        "rotated_feature_align",
    ],
    "oriented_reppoints/oriented-reppoints-qbox_r50_fpn_1x_dota.py": [
        "convex_giou convex_iou deform_conv2d knn min_area_polygons nms_rotated",
        "deform_conv2d",
    ],
    "sasm_reppoints/sasm-reppoints-qbox_r50_fpn_1x_dota.py": [
        "convex_giou convex_iou deform_conv2d min_area_polygons nms_rotated points_in_polygons",
        "deform_conv2d",
    ],
}


def images(count, box_type):
    boxes = RotatedBoxes([[60, 64, 80, 36, 0.5], [36, 40, 40, 20, -0.9], [90, 96, 48, 24, 0.1]])
    metainfo = {"img_shape": (SIZE, SIZE), "ori_shape": (SIZE, SIZE), "scale_factor": (1.0, 1.0)}
    samples = [DetDataSample(metainfo=metainfo) for _ in range(count)]
    for sample in samples:
        sample.gt_instances = InstanceData(bboxes=boxes.convert_to(box_type), labels=torch.arange(3))
        sample.ignored_instances = sample.gt_instances[:0]
    return {
        "inputs": list(torch.randint(256, (count, 3, SIZE, SIZE), dtype=torch.uint8)),
        "data_samples": samples,
    }


@pytest.mark.parametrize("name", DETECTORS, ids=lambda name: name.split("/")[0])
def test_trains_a_step_and_predicts(shipped, ops_that_ran, name):
    config, box_type = shipped("mmrotate", name), "qbox" if "qbox" in name else "rbox"
    if (
        "sasm" in name
    ):  # The last level of so small an image has one place, and its first loss calls `.cuda()`.
        config.model.bbox_head.loss_bbox_init.type = "ConvexGIoULoss"
        config.model.train_cfg.refine.assigner.topk = 1
    model = mmdet_models.build(mmdet_models.made_small(config.model), MODELS)
    mmdet_models.train_step(model, images(2, box_type))
    assert all(each.grad.any() for each in model.neck.parameters())
    (prediction,) = mmdet_models.predict(model, images(1, box_type))
    found = prediction.pred_instances
    assert len(found) > 0 and found.bboxes.shape[1] == 5
    assert found.bboxes.isfinite().all() and found.scores.isfinite().all()
    assert ops_that_ran() == DETECTORS[name]


def write_dota(folder, count):
    """Write images with one bright rotated rectangle each, and their annotations."""
    random = np.random.default_rng(0)
    for part in ("images", "annfiles"):
        (folder / "trainval" / part).mkdir(parents=True)
    for index in range(count):
        x, y, w, h, degrees = random.uniform([50, 50, 56, 32, -30], [78, 78, 72, 44, 30]).tolist()
        corners = cv2.boxPoints(((x, y), (w, h), degrees)).round().astype(np.int32)
        pixels = cv2.fillPoly(random.integers(0, 60, (SIZE, SIZE, 3), dtype=np.uint8), [corners], (230,) * 3)
        cv2.imwrite(str(folder / f"trainval/images/{index}.png"), pixels)
        (folder / f"trainval/annfiles/{index}.txt").write_text(
            f"{' '.join(map(str, corners.flat))} plane 0\n"
        )


def test_oriented_rcnn_trains_and_is_scored_by_dota_metric(shipped, ops_that_ran, tmp_path):
    write_dota(tmp_path, 8)
    config = shipped("mmrotate", "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py")
    config.model = mmdet_models.made_small(config.model)
    config.merge_from_dict(
        {
            "model.backbone": {"depth": 18, "base_channels": 8, "frozen_stages": -1, "norm_eval": False},
            "model.neck": {"in_channels": [8, 16, 32, 64], "out_channels": 16},
            "model.rpn_head": {"in_channels": 16, "feat_channels": 16},
            "model.roi_head.bbox_roi_extractor.out_channels": 16,
            "model.roi_head.bbox_head": {"in_channels": 16, "fc_out_channels": 32, "num_classes": 1},
            "train_cfg": {"max_epochs": 15, "val_interval": 15},
            "param_scheduler": [],
            "default_hooks.logger.interval": 4,
            "default_hooks.checkpoint.interval": 15,
            "randomness.seed": 0,
            "work_dir": str(tmp_path / "work"),
        }
    )
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(
            data_root=str(tmp_path), img_shape=(SIZE, SIZE), metainfo={"classes": ("plane",)}
        )
        next(step for step in loader.dataset.pipeline if step.type == "mmdet.Resize").scale = (SIZE, SIZE)
    Runner.from_cfg(config).train()

    (log,) = tmp_path.glob("work/*/vis_data/scalars.json")
    *trained, validated = map(json.loads, log.read_text().splitlines())
    assert all(math.isfinite(row["loss"]) for row in trained)
    assert validated["dota/mAP"] > 0.5
    assert ops_that_ran() == [
        "batched_nms box_iou_rotated nms_rotated roi_align_rotated",
        "roi_align_rotated",
    ]
