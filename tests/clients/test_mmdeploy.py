"""MMDeploy's own export of Faster R-CNN with DCNv2, at its default opset."""

import copy
import functools
import os

import numpy as np
import torch
from mmengine import Config

from mmops.testing import assert_close

POST_PROCESSING = {
    "score_threshold": 0.0,
    "iou_threshold": 0.5,
    "max_output_boxes_per_class": 20,
    "pre_top_k": 200,
    "keep_top_k": 10,
    "background_label_id": -1,
}
DEPLOYMENT = {
    "onnx_config": {
        "type": "onnx",
        "opset_version": 11,
        "input_names": ["input"],
        "output_names": ["dets", "labels"],
        "input_shape": None,
        "keep_initializers_as_inputs": False,
        "dynamic_axes": {"input": {0: "batch", 2: "height", 3: "width"}},
    },
    "codebase_config": {"type": "mmdet", "task": "ObjectDetection", "post_processing": POST_PROCESSING},
    "backend_config": {"type": "onnxruntime"},
}


def test_the_file_detects_what_torch_does(models, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from mmdeploy.apis import build_task_processor, torch2onnx
    from mmdeploy.core import RewriterContext

    config = models.load_config("dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py")
    config.model = models.made_small(models.without_downloads(config.model))
    config.model.backbone.update(base_channels=8, stem_channels=8)
    config.model.neck.in_channels = [32, 64, 128, 256]
    config.test_dataloader.dataset.pipeline[1].scale = 96, 64
    task = build_task_processor(copy.deepcopy(config), Config(DEPLOYMENT), "cpu")
    detector = task.build_pytorch_model(None)
    for name, parameter in detector.named_parameters():
        if "conv_offset" in name or name.endswith("cls.weight"):  # Moved samples, and scores that differ.
            torch.nn.init.normal_(parameter, std=0.5)
    torch.save(detector.state_dict(), checkpoint := str(tmp_path / "weights.pth"))

    monkeypatch.setattr(torch.onnx, "export", functools.partial(torch.onnx.export, dynamo=False))
    image = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    torch2onnx(image, str(tmp_path), "detector.onnx", Config(DEPLOYMENT), config, checkpoint, "cpu")

    other, samples = torch.randn(1, 3, 128, 160), task.create_input(image)[0]["data_samples"]
    outputs = onnxruntime.InferenceSession(tmp_path / "detector.onnx").run(None, {"input": other.numpy()})
    with RewriterContext(Config(DEPLOYMENT), backend="onnxruntime", opset=11), torch.no_grad():
        boxes, labels = detector(other, samples, mode="predict")
    assert boxes[..., 4].min() > 0
    assert_close([torch.from_numpy(each) for each in outputs], [boxes, labels])
