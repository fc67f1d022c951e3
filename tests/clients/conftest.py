import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from mmops._core import run
from tests.compat.conftest import installed, models  # noqa: F401 (fixtures)


class Stepped(NamedTuple):
    """A model after a step, its prediction for one scene, and the names of the ops that ran each way."""

    model: torch.nn.Module
    prediction: object
    forward: set[str]
    backward: set[str]


@pytest.fixture
def step_mmdet3d(model_device):
    """Return a function that trains a shipped config for a step and predicts, with fallback forbidden."""
    with mock.patch.dict(os.environ):
        from scripts import mmdet3d_models, mmdet_models

        # isort: split
        from scripts import mmdet3d_inputs

    def step(name):
        config = mmdet3d_models.load_config(f"{name}.py")
        model = mmdet3d_models.build(mmdet3d_models.small_model(config)).to(model_device)
        with (
            mock.patch.object(run, "forward", wraps=run.forward) as forward,
            mock.patch.object(run, "backward", wraps=run.backward) as backward,
        ):
            mmdet_models.train_step(model, mmdet3d_inputs.batch(config, 2, training=True))
            (prediction,) = mmdet_models.predict(model, mmdet3d_inputs.batch(config, 1, training=False))
        if "pred_instances_3d" in prediction:
            found = prediction.pred_instances_3d
            assert len(found) > 0
            assert torch.cat([found.bboxes_3d.tensor, found.scores_3d[:, None]], dim=1).isfinite().all()
        else:
            assert prediction.pred_pts_seg.pts_semantic_mask.shape == (
                len(prediction.gt_pts_seg.pts_instance_mask),
            )
        names = [{call.args[0].name for call in spy.call_args_list} for spy in (forward, backward)]
        return Stepped(model, prediction, *names)

    with mmdet_models.as_in_a_runner("mmdet3d"):
        yield step
