from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops.bench.onnx_peer import onnx_call
from mmops.bench.openvino_peer import openvino_call
from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.ops.modulated_deform_conv import modulated_deform_conv2d
from mmops.testing import assert_close
from mmops.testing.calls import tensors_in

_CHANNELS, _SIZE = 256, (50, 84)


def _inputs(setup: Setup) -> list[Tensor]:
    images = setup.batch * setup.scale
    tensors = (
        torch.randn(images, _CHANNELS, *_SIZE),
        torch.randn(images, 18, *_SIZE),
        torch.rand(images, 9, *_SIZE),
        torch.randn(_CHANNELS, _CHANNELS, 3, 3) / 48,
        torch.randn(_CHANNELS),
    )
    return [each.to(setup.device) for each in tensors]


def _ours(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return lambda: modulated_deform_conv2d(input, offset, mask, weight, bias, padding=1)


def _torchvision(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Call:
    from torchvision.ops import deform_conv2d

    return lambda: deform_conv2d(input, offset, weight, bias, padding=(1, 1), mask=mask)


def _on_runtime(
    call: Callable[..., Call], input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
) -> Call:
    inputs = {"X": input, "W": weight, "offset": offset, "B": bias, "mask": mask}
    return call("DeformConv", inputs, constants=["W", "B"], pads=[1, 1, 1, 1])


def _dense(input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return lambda: torch.nn.functional.conv2d(input, weight, bias, padding=1)


def _comparison(setup: Setup, dtype: torch.dtype) -> Callable[[Any, Any], None]:
    """Compare within a share of the largest value: the sums are long, and a GPU may round to TF32."""
    tolerance = 1e-5 if setup.device.type == "cpu" else 2e-3 if dtype == torch.float32 else 2e-2

    def compare(theirs: Any, ours: Any) -> None:
        for got, want in zip(tensors_in(theirs), tensors_in(ours), strict=True):
            assert_close(got, want.to(got.dtype), rtol=0, atol=tolerance * got.abs().max().item())

    return compare


def _forward(setup: Setup, dtype: torch.dtype) -> Contest:
    input, offset, mask, weight, bias = wide = _inputs(setup)
    inputs = [input.to(dtype), offset, mask, weight.to(dtype), bias.to(dtype)]
    peers = {"torchvision": Peer(lambda: _torchvision(*wide))}
    if setup.device.type == "cpu":
        peers["onnxruntime"] = Peer(lambda: _on_runtime(onnx_call, *wide))
        peers["openvino"] = Peer(lambda: _on_runtime(openvino_call, *wide))
    return Contest(_ours(*inputs), peers, inputs, ("conv2d", _dense(*inputs)), _comparison(setup, dtype))


def _train(setup: Setup, dtype: torch.dtype) -> Contest:
    input, offset, mask, weight, bias = wide = [each.requires_grad_() for each in _inputs(setup)]
    narrow = (input.to(dtype), offset, mask, weight.to(dtype), bias.to(dtype))
    inputs = [each.detach().requires_grad_() for each in narrow]
    wide_upstream = torch.randn_like(input)
    upstream = wide_upstream.to(dtype)
    return Contest(
        training(_ours(*inputs), inputs, upstream),
        {"torchvision": Peer(lambda: training(_torchvision(*wide), wide, wide_upstream))},
        [*inputs, upstream],
        ("conv2d", training(_dense(*inputs), [inputs[0], *inputs[3:]], upstream)),
        _comparison(setup, dtype),
    )


@workload("modulated_deform_conv2d/forward", cpu=1.2, cuda=2, max_growth=12)
def forward(setup: Setup) -> Contest:
    return _forward(setup, torch.float32)


@workload("modulated_deform_conv2d/train", cpu=12, cuda=2, max_growth=12)
def train(setup: Setup) -> Contest:
    return _train(setup, torch.float32)


@workload("modulated_deform_conv2d/bfloat16", cuda=4, max_growth=12)
def bfloat16(setup: Setup) -> Contest:
    return _forward(setup, torch.bfloat16)


@workload("modulated_deform_conv2d/bfloat16_train", cuda=4, max_growth=12)
def bfloat16_train(setup: Setup) -> Contest:
    return _train(setup, torch.bfloat16)
