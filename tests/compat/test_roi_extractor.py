"""`PyramidRoIExtractor` beside MMDetection's `SingleRoIExtractor`."""

import importlib
from unittest import mock

import pytest
import torch

from mmops._core import run
from mmops.testing import assert_close
from tests.ops.test_pyramid_roi_align import boxes_of_all_sizes, pyramid

ALIGN = {"type": "RoIAlign", "output_size": 3, "sampling_ratio": 0}


@pytest.fixture
def registry(models):
    importlib.import_module("mmops.compat.mmdet")
    return models.MODELS


@pytest.mark.parametrize(
    ("options", "levels", "scale_factor"),
    [
        ({}, 4, None),
        ({}, 2, None),
        ({}, 1, None),
        ({"finest_scale": 28, "roi_layer": {**ALIGN, "sampling_ratio": 2, "aligned": False}}, 4, None),
        ({}, 4, 1.3),
        ({"roi_layer": {**ALIGN, "pool_mode": "max"}}, 4, None),
        ({"roi_layer": {"type": "RoIPool", "output_size": 3}}, 4, None),
    ],
)
def test_it_gives_the_same_features_and_gradients(registry, options, levels, scale_factor):
    torch.manual_seed(0)
    config = {"roi_layer": ALIGN, "out_channels": 3, "featmap_strides": [4, 8, 16, 32], **options}
    feats, boxes = tuple(pyramid((4, 8, 16, 32)).values())[:levels], boxes_of_all_sizes(30)
    rois = torch.cat([torch.randint(2, (len(boxes), 1)), boxes], dim=1)
    results = [
        registry.build({"type": kind, **config})(feats, rois, scale_factor)
        for kind in ("PyramidRoIExtractor", "SingleRoIExtractor")
    ]
    assert_close(*results)
    upstream = torch.randn_like(results[0])
    assert_close(*(torch.autograd.grad(each, feats, upstream) for each in results))


def test_a_step_of_faster_rcnn_has_the_same_gradients(models, registry):
    config = models.load_config("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py").model
    config.roi_head.bbox_roi_extractor.update(type="PyramidRoIExtractor", finest_scale=14)
    model, data = (
        models.build(models.made_small(models.without_downloads(config))),
        models.images(2, 128, 128),
    )

    def step():
        torch.manual_seed(0)
        with mock.patch.object(run, "backward", wraps=run.backward) as backward:
            models.train_step(model, data)
        trained = [*model.neck.parameters(), *model.roi_head.parameters()]
        return [call.args[0].name for call in backward.call_args_list], [each.grad for each in trained]

    calls, gradients = step()
    assert calls == ["pyramid_roi_align"]
    assert len(models.predict(model, models.images(1, 128, 128))[0].pred_instances) > 0
    single = {**config.roi_head.bbox_roi_extractor, "type": "SingleRoIExtractor"}
    model.roi_head.bbox_roi_extractor = registry.build(single)
    calls, expected = step()
    assert set(calls) == {"roi_align"} and len(calls) > 1
    assert_close(gradients, expected)
