import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mmops.bench.onnx_peer import exported_model, on_onnx_runtime
from mmops.bench.openvino_peer import on_openvino
from mmops.bench.workload import Contest, Peer, Setup, training, workload
from mmops.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmops.testing import assert_close

_LEVELS = ((50, 84), (25, 42), (13, 21), (7, 11))
_SIZES = [height * width for height, width in _LEVELS]
_HEADS, _CHANNELS, _POINTS = 8, 32, 4


def _inputs(setup: Setup) -> tuple[Tensor, Tensor, Tensor]:
    """A query for each position. Samples lie anywhere, which is harder on a cache than a trained model is."""
    samples = (setup.batch, sum(_SIZES) * setup.scale, _HEADS, len(_LEVELS), _POINTS)
    value = torch.randn(setup.batch, sum(_SIZES), _HEADS, _CHANNELS)
    weights = torch.randn(samples).flatten(3).softmax(3).view(samples)
    return value.to(setup.device), torch.rand(*samples, 2).to(setup.device), weights.to(setup.device)


def _with_grid_sample(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """`grid_sample` on each level, and a weighted sum. Quickest with channels last and queries inmost.

    `torch.compile` makes it several times slower on the CPU, and so is no peer.
    """
    total = value.new_zeros(())
    levels = zip(value.split(_SIZES, dim=1), _LEVELS, locations.unbind(3), weights.unbind(3), strict=True)
    for level, shape, places, shares in levels:
        maps = level.transpose(1, 2).reshape(-1, *shape, _CHANNELS).permute(0, 3, 1, 2)
        grid = (2 * places - 1).permute(0, 2, 3, 1, 4).flatten(0, 1)
        samples = grid_sample(maps, grid, align_corners=False)
        total = total + (samples * shares.permute(0, 2, 3, 1).flatten(0, 1)[:, None]).sum(2)
    return total.view(len(value), _HEADS * _CHANNELS, -1).transpose(1, 2).contiguous()


def _contest(setup: Setup, trains: bool) -> Contest:
    inputs = value, locations, weights = [each.requires_grad_(trains) for each in _inputs(setup)]
    shapes = torch.tensor(_LEVELS, device=setup.device)
    starts = torch.tensor([0, *_SIZES[:-1]], device=setup.device).cumsum(0)

    def ours() -> Tensor:
        return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)

    def peer() -> Tensor:
        return _with_grid_sample(value, locations, weights)

    if not trains:
        peers = {"grid_sample": Peer(lambda: peer)}
        if value.is_cpu:
            feed = {"value": value, "locations": locations, "weights": weights}
            model = functools.cache(lambda: exported_model(_with_grid_sample, feed))
            peers["onnxruntime"] = Peer(lambda: on_onnx_runtime(model(), feed))
            peers["openvino"] = Peer(lambda: on_openvino(model(), feed))
        return Contest(ours, peers, inputs=inputs)

    def compare(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        # On a pixel's centre line, rounding decides which side's slope a location gets.
        pixels = locations.detach() * shapes.flip(1)[:, None] - 0.5
        clear = (pixels - pixels.round()).abs() > 1e-4
        assert_close(*[(grads[0], grads[1] * clear, grads[2]) for grads in (actual, expected)])

    upstream = torch.randn(*locations.shape[:2], _HEADS * _CHANNELS).to(setup.device)
    peers = {"grid_sample": Peer(lambda: training(peer, inputs, upstream))}
    return Contest(training(ours, inputs, upstream), peers, inputs=[*inputs, upstream], compare=compare)


@workload("multi_scale_deform_attn/forward", cpu=18, cuda=5, max_growth=12)
def forward(setup: Setup) -> Contest:
    return _contest(setup, trains=False)


@workload("multi_scale_deform_attn/train", cpu=29, cuda=5, max_growth=12)
def train(setup: Setup) -> Contest:
    return _contest(setup, trains=True)
