"""MMDetection's own train.py and test.py, unedited, on a `dpool` model and a generated data set."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

IMAGES, SIZE = 8, 64
CONFIG = "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py"
GUIDE = Path(__file__).parents[2] / "docs/openmmlab.md"


def documented_gloo_wrapper():
    return re.search(r"`on_gloo.py`:\s*```py\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.S)[1]


def write_coco(folder):
    """Write images with one bright rectangle each, and their annotations."""
    random = np.random.default_rng(0)
    coco = {"info": {}, "images": [], "annotations": [], "categories": [{"id": 1, "name": "box"}]}
    for index in range(1, IMAGES + 1):
        x, y, width, height = [*random.integers(2, 20, 2).tolist(), *random.integers(28, 42, 2).tolist()]
        pixels = random.integers(0, 60, (SIZE, SIZE, 3), dtype=np.uint8)
        pixels[y : y + height, x : x + width] = 230
        Image.fromarray(pixels).save(folder / f"{index}.png")
        coco["images"].append({"id": index, "file_name": f"{index}.png", "width": SIZE, "height": SIZE})
        box = {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
        coco["annotations"].append({"id": index, "image_id": index, "category_id": 1, **box})
    (folder / "coco.json").write_text(json.dumps(coco))


def write_config(models, folder, overrides):
    config = models.load_config(CONFIG)
    config.model = models.made_small(models.without_downloads(config.model))
    config.merge_from_dict(
        {
            "model.backbone": {"depth": 18, "base_channels": 8, "frozen_stages": -1, "norm_eval": False},
            "model.neck": {"in_channels": [8, 16, 32, 64], "out_channels": 16},
            "model.rpn_head": {"in_channels": 16, "feat_channels": 16},
            "model.roi_head.bbox_roi_extractor.out_channels": 16,
            "model.roi_head.bbox_roi_extractor.roi_layer": {"output_channels": 16, "deform_fc_channels": 32},
            "model.roi_head.bbox_head": {"in_channels": 16, "fc_out_channels": 32, "num_classes": 1},
            "train_cfg.max_epochs": 1,
            "param_scheduler": [],
            "optim_wrapper.optimizer.lr": 0.002,
            "default_hooks.logger.interval": 1,
            "randomness.seed": 0,
            "work_dir": "work",
        }
    )
    for part in ("train", "val", "test"):
        loader = config[f"{part}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=".", ann_file="coco.json", metainfo={"classes": ("box",)})
        loader.dataset.data_prefix.img = ""
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (SIZE, SIZE)
    config.val_evaluator.ann_file = config.test_evaluator.ann_file = "coco.json"
    config.merge_from_dict(overrides)
    config.dump(folder / "config.py")


def scalars(folder):
    """Return what all runs have logged, in order."""
    logs = sorted(folder.glob("work/*/vis_data/scalars.json"))
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


@pytest.mark.parametrize("ranks", [1, 2], ids=["one_process", "torchrun"])
def test_trains_validates_saves_resumes_and_evaluates(models, tmp_path, ranks):
    write_coco(tmp_path)
    if ranks == 1:
        launcher, options = [], []
        overrides = {"train_dataloader.num_workers": 1, "env_cfg.mp_cfg.mp_start_method": "spawn"}
    else:
        (tmp_path / "on_gloo.py").write_text(documented_gloo_wrapper())
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher, options = [*launcher, "--nproc-per-node=2", "on_gloo.py"], ["--launcher", "pytorch"]
        overrides = {"train_dataloader.num_workers": 1, "model_wrapper_cfg": {"device_ids": None}}
        overrides["model.backbone.norm_cfg.type"] = "MMSyncBN"
    write_config(models, tmp_path, overrides)

    def run(tool, *arguments):
        script = models.PACKAGED / "tools" / tool
        command = [sys.executable, "-m", "mmops", "run", *launcher, script, "config.py", *arguments, *options]
        environment = {**os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert done.returncode == 0, output[-6000:]
        assert "FallbackWarning" not in output
        return output

    assert f"GPU number: {ranks}" in run("train.py")
    resumed = run(
        "train.py", "--resume", "--cfg-options", "train_cfg.max_epochs=2", "train_dataloader.num_workers=0"
    )
    run("test.py", "work/epoch_2.pth", "--work-dir", "evaluation")

    steps = IMAGES // 2 // ranks
    assert f"resumed epoch: 1, iter: {steps}" in resumed
    trained = [row for row in scalars(tmp_path) if "loss" in row]
    assert [row["iter"] for row in trained] == list(range(1, 2 * steps + 1))
    assert all(math.isfinite(row["loss"]) for row in trained)
    key = "roi_head.bbox_roi_extractor.roi_layers.0.offset_fc.4.weight"
    first, second = (
        torch.load(tmp_path / "work" / f"epoch_{epoch}.pth", weights_only=False)["state_dict"][key]
        for epoch in (1, 2)
    )
    assert first.any(), "the offsets start at zero, and must have learnt"
    assert not torch.equal(first, second)
    validated = [row for row in scalars(tmp_path) if "coco/bbox_mAP" in row]
    (report,) = tmp_path.glob("evaluation/*/*.json")
    # Every rank writes this file, so the end of a longer report may follow a shorter one.
    evaluated, _ = json.JSONDecoder().raw_decode(report.read_text())
    assert len(validated) == 2
    assert evaluated["coco/bbox_mAP_50"] == validated[1]["coco/bbox_mAP_50"] > 0
