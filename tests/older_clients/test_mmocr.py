"""MMOCR's text detectors that grow kernels into words."""

import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from mmocr.registry import MODELS
from mmocr.structures import TextDetDataSample

from scripts import mmdet_models

SIZE = 128
PANET = "textdet/panet/_base_panet_resnet18_fpem-ffm.py"
PSENET = "textdet/psenet/_base_psenet_resnet50_fpnf.py"
both = pytest.mark.parametrize("name", [PANET, PSENET], ids=["panet", "psenet"])


def pages(count):
    metainfo = {"img_shape": (SIZE, SIZE), "ori_shape": (SIZE, SIZE), "scale_factor": (1.0, 1.0)}
    samples = [TextDetDataSample(metainfo=metainfo) for _ in range(count)]
    for sample in samples:
        words = np.float32([[10, 10, 110, 14, 108, 50, 8, 46], [20, 70, 100, 70, 100, 110, 20, 110]])
        sample.gt_instances = InstanceData(polygons=list(words), ignored=torch.zeros(2, dtype=torch.bool))
    return {
        "inputs": list(torch.randint(256, (count, 3, SIZE, SIZE), dtype=torch.uint8)),
        "data_samples": samples,
    }


@both
def test_trains_a_step_and_predicts(shipped, ops_that_ran, name):
    model = mmdet_models.build(shipped("mmocr", name).model, MODELS)
    mmdet_models.train_step(model, pages(2))
    (prediction,) = mmdet_models.predict(model, pages(1))
    assert len(prediction.pred_instances.polygons) == len(prediction.pred_instances.scores)
    assert ops_that_ran() == ["flood_labels", ""]


@both
def test_words_that_touch_are_told_apart(shipped, name):
    """An untrained model finds no words, so these are the maps of a perfect one, at a quarter of the size."""
    head = shipped("mmocr", name).model.det_head
    maps = torch.full((1, head.out_channel, 32, 32), -9.0)
    maps[:, 0, 4:20, 2:30] = 9
    if name == PANET:  # The kernels, then embeddings.
        maps[:, 1, 6:10, 4:28] = maps[:, 1, 14:18, 4:28] = maps[:, 2:, 12:] = 9
    else:  # Ever smaller kernels.
        maps[:, 1:, 6:10, 4:28] = maps[:, 1:, 14:18, 4:28] = 9
    (page,) = MODELS.build(head.postprocessor)(maps, pages(1)["data_samples"])
    corners = [each.reshape(-1, 2) / 4 for each in page.pred_instances.polygons]
    np.testing.assert_allclose(
        [[*each.min(0), *each.max(0)] for each in corners], [[2, 4, 29, 11], [2, 12, 29, 19]], atol=1e-4
    )
    assert (page.pred_instances.scores > 0.99).all()
