"""A detector of Transformers, with the `transformers` adapter and without."""

import copy
import functools
import inspect
import types

import torch
from torch import Tensor, nn

import mmops.compat.transformers
from mmops.bench.workload import Contest, Peer, Setup, workload
from mmops.testing import assert_close


def _deformable_detr() -> nn.Module:
    """The published R-50 model, with random weights that spread its samples a few pixels."""
    import transformers

    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
    config = transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=91)
    model = transformers.DeformableDetrForObjectDetection(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            nn.init.normal_(parameter, std=0.02)
    return model


def _without_the_adapter(model: nn.Module) -> nn.Module:
    stock = copy.deepcopy(model)
    for layer in stock.modules():
        if type(layer).__name__ == "MultiScaleDeformableAttention":
            layer.forward = types.MethodType(inspect.unwrap(type(layer).forward), layer)
    return stock


@torch.inference_mode()
def _detect(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    found = model(pixel_values=images)
    return found.logits, found.pred_boxes


@workload("transformers/deformable_detr", model_of="transformers", cpu=2, cuda=1.3)
def deformable_detr(setup: Setup) -> Contest:
    """One image of 480x640. A GPU gets four of 800x1066, which the model's image processor makes of those."""
    mmops.compat.transformers.install()
    model = _deformable_detr().to(setup.device)
    shape = (1, 3, 480, 640) if setup.device.type == "cpu" else (4, 3, 800, 1066)
    images = torch.randn(shape).to(setup.device)
    stock = functools.partial(_detect, _without_the_adapter(model), images)
    compare = functools.partial(assert_close, rtol=1e-3, atol=1e-3)
    return Contest(lambda: _detect(model, images), {"transformers": Peer(lambda: stock)}, compare=compare)
