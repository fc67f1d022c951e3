"""MMagic's StyleGAN2, whose two penalties differentiate a gradient."""

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict

import mmops
from tests.older_clients.placeholders import placeholders_for

# These serve its other models, and some need an older Transformers.
UNUSED = """
    albumentations controlnet_aux diffusers huggingface_hub lpips requests resize_right safetensors
    transformers
"""
with placeholders_for(*UNUSED.split()):
    import mmagic.models  # noqa: F401
    from mmagic.registry import MODELS
    from mmagic.structures import DataSample


def step(config):
    """Return the losses of a first step, which has both penalties, and how it changed each parameter."""
    torch.manual_seed(0)
    model = MODELS.build(config)
    parts = {"generator": model.generator, "discriminator": model.discriminator}
    before = {name: each.clone() for name, each in model.named_parameters() if "_ema" not in name}
    optimizers = {
        name: OptimWrapper(torch.optim.SGD(part.parameters(), 0.01)) for name, part in parts.items()
    }
    samples = [DataSample(gt_img=each) for each in torch.rand(2, 3, 8, 8) * 255]
    losses = model.train_step({"inputs": {}, "data_samples": samples}, OptimWrapperDict(**optimizers))
    return losses, {name: (model.get_parameter(name) - each).detach() for name, each in before.items()}


def test_stylegan2_steps_with_both_penalties(shipped, ops_that_ran):
    config = shipped("mmagic", "_base_/models/base_styleganv2.py").model
    config.generator.update(out_size=8, num_mlps=2, mix_prob=0)
    config.discriminator.in_size = 8
    losses, changes = step(config)
    assert losses["loss_r1_gp"] > 0 and losses["loss_path_regular"] > 0
    assert all(each.isfinite().all() and each.any() for each in changes.values())
    assert ops_that_ran() == ["upfirdn2d", "upfirdn2d"]
    with mmops.use_backend("reference"):
        expected = step(config)
    torch.testing.assert_close((losses, changes), expected, rtol=1e-3, atol=1e-5)
