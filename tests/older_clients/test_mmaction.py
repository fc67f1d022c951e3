"""MMAction2's TIN, which shifts groups of channels in time."""

import torch
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample

from scripts import mmdet_models
from tests.older_clients.placeholders import placeholders_for

# Its wheel lacks the first, and the second needs an older Transformers.
with placeholders_for("mmaction.models.localizers.drn", "mmaction.models.multimodal"):
    from mmaction.models.backbones.resnet_tin import OffsetNet, linear_sampler


def clips(count):
    samples = [ActionDataSample().set_gt_label(label) for label in range(count)]
    return {
        "inputs": list(torch.randint(256, (count, 8, 3, 32, 32), dtype=torch.uint8)),
        "data_samples": samples,
    }


def test_tin_trains_a_step_and_predicts(shipped):
    config = shipped("mmaction", "_base_/models/tin_r50.py").model
    config.backbone.pretrained2d = False
    model = mmdet_models.build(config, MODELS)
    mmdet_models.train_step(model, clips(2))
    offsets = [each.fc2.bias.grad for each in model.modules() if isinstance(each, OffsetNet)]
    assert len(offsets) == 16 and all(each.any() for each in offsets)
    (prediction,) = mmdet_models.predict(model, clips(1))
    torch.testing.assert_close(prediction.pred_score.sum().item(), 1.0, rtol=0, atol=1e-5)


def test_its_sampler_shifts_by_fractions_of_a_frame_with_true_gradients():
    frames = torch.tensor([10.0, 20, 30]).view(1, 3, 1, 1, 1).repeat(1, 1, 2, 1, 1)
    shifted = linear_sampler(frames, torch.tensor([[0.5, -1.25]]))
    assert shifted.view(3, 2).T.tolist() == [[5, 15, 25], [22.5, 22.5, 0]]
    inputs = (
        torch.randn(2, 4, 4, 1, 2, dtype=torch.float64),
        torch.empty(2, 2, dtype=torch.float64).uniform_(-2, 2),
    )
    assert torch.autograd.gradcheck(linear_sampler, [each.requires_grad_() for each in inputs])
