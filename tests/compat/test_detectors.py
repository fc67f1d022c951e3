"""One training step and one prediction of MMDetection's own configs, on tuned kernels alone."""

from unittest import mock

import pytest
import torch

from mmops._core import run

TWO_STAGE = "batched_nms roi_align"
ATTENTION = "multi_scale_deform_attn"

# Each config, and the ops that it must reach.
DETECTORS = {
    "faster_rcnn/faster-rcnn_r50_fpn_1x_coco": TWO_STAGE,
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco": "batched_nms deform_roi_pool",
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco": "batched_nms deform_roi_pool",
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco": f"{TWO_STAGE} deform_conv2d",
    "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco": f"{TWO_STAGE} modulated_deform_conv2d",
    "carafe/faster-rcnn_r50_fpn-carafe_1x_coco": f"{TWO_STAGE} carafe",
    "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco": f"{TWO_STAGE} soft_nms",
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco": TWO_STAGE,
    "retinanet/retinanet_r50_fpn_1x_coco": "batched_nms",
    "rtmdet/rtmdet_tiny_8xb32-300e_coco": "batched_nms",
    "yolox/yolox_tiny_8xb8-300e_coco": "batched_nms",
    "tood/tood_r50_fpn_1x_coco": "batched_nms deform_conv2d",
    "vfnet/vfnet_r50_fpn_1x_coco": "batched_nms deform_conv2d",
    "dyhead/atss_r50_fpn_dyhead_1x_coco": "batched_nms modulated_deform_conv2d",
    "point_rend/point-rend_r50-caffe_fpn_ms-1x_coco": TWO_STAGE,
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco": ATTENTION,
    "dino/dino-4scale_r50_8xb2-12e_coco": ATTENTION,
    "mask2former/mask2former_r50_8xb2-lsj-50e_coco": ATTENTION,
    "nas_fcos/nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco": "batched_nms modulated_deform_conv2d",
}


@pytest.mark.parametrize("name", DETECTORS, ids=lambda name: name.split("/")[1])
def test_trains_and_predicts(models, name, model_device):
    config = models.load_config(f"{name}.py").model
    model = models.build(models.made_small(models.without_downloads(config))).to(model_device)
    with (
        mock.patch.object(run, "forward", wraps=run.forward) as forward,
        mock.patch.object(run, "backward", wraps=run.backward) as backward,
    ):
        models.train_step(model, models.images(2, 128, 128))
        (result,) = models.predict(model, models.images(1, 128, 128))

    expected = set(DETECTORS[name].split())
    assert {call.args[0].name for call in forward.call_args_list} == expected
    assert {call.args[0].name for call in backward.call_args_list} == expected - {"batched_nms", "soft_nms"}
    layers = [layer for layer in model.modules() if type(layer).__module__.startswith("mmops.")]
    assert all(parameter.grad is not None for layer in layers for parameter in layer.parameters())
    found = result.pred_instances
    assert len(found) > 0
    assert torch.cat([found.bboxes, found.scores[:, None]], dim=1).isfinite().all()
