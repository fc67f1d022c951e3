"""The inputs and the peers of the pooling workloads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops.bench.onnx_peer import onnx_call
from mmops.bench.openvino_peer import openvino_call
from mmops.bench.workload import Call, Peer, Setup, training
from mmops.ops.roi_align import roi_align
from mmops.testing import assert_close

SCALE = 1 / 8
SIZE = 7
PYRAMID_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


def map_and_rois(setup: Setup, channels: int = 256) -> tuple[Tensor, Tensor]:
    """Return 100x168 maps of 800x1344 images, and 512 RoIs an image with sides of 45 to 224 pixels."""
    input = torch.randn(setup.batch, channels, 100, 168)
    return input.to(setup.device), random_rois(setup, 512 * setup.batch * setup.scale, 45, 224)


def pyramid_and_rois(setup: Setup) -> tuple[list[Tensor], Tensor]:
    """Return four levels of an FPN, and 512 RoIs an image with sides of 16 to 800 pixels."""
    count = 128 * setup.batch * setup.scale
    rois = torch.cat([random_rois(setup, count, 16, longest) for longest in (100, 200, 400, 800)])
    return [torch.randn(setup.batch, 256, 200 >> n, 336 >> n, device=setup.device) for n in range(4)], rois


def pyramid_level(rois: Tensor) -> Tensor:
    return ((rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt() / 56).log2().floor().clamp(0, 3)


def random_rois(setup: Setup, count: int, shortest: float, longest: float) -> Tensor:
    sides = torch.empty(count, 2).uniform_(shortest, longest)
    corners = torch.rand(count, 2) * (torch.tensor([1344, 800]) - sides)
    images = torch.randint(setup.batch, (count, 1))
    return torch.cat([images, corners, corners + sides], dim=1).to(setup.device)


def upstream_gradient(input: Tensor, rois: Tensor) -> Tensor:
    return torch.randn(len(rois), input.shape[1], SIZE, SIZE, device=input.device, dtype=input.dtype)


def on_runtime(call: Callable[..., Call], input: Tensor, rois: Tensor, scale: float = SCALE) -> Call:
    """Return ONNX's RoiAlign, by `onnx_call` or `openvino_call`."""
    inputs = {"input": input, "rois": rois[:, 1:], "images": rois[:, 0].long()}
    # OpenVINO's defaults for these are not the standard's.
    defaults = {"sampling_ratio": 0, "mode": "avg", "coordinate_transformation_mode": "half_pixel"}
    return call("RoiAlign", inputs, output_height=SIZE, output_width=SIZE, spatial_scale=scale, **defaults)


def roi_align_peers(input: Tensor, rois: Tensor, upstream: Tensor | None = None) -> dict[str, Peer]:
    """Return the peers' plain RoIAlign; with its backward, if there is an upstream gradient."""

    def timed(forward: Call) -> Call:
        return forward if upstream is None else training(forward, [input], upstream)

    def torchvision() -> Call:
        from torchvision.ops import roi_align

        return timed(lambda: roi_align(input, rois, SIZE, SCALE, 0, aligned=True))

    expects = timed(lambda: roi_align(input, rois, SIZE, SCALE))
    peers = {"torchvision": Peer(torchvision, expects)}
    if input.is_cpu and upstream is None:
        peers["onnxruntime"] = Peer(lambda: on_runtime(onnx_call, input, rois), expects)
        peers["openvino"] = Peer(lambda: on_runtime(openvino_call, input, rois), expects)
    return peers


def copy_of_the_same_bytes(input: Tensor, rois: Tensor) -> tuple[str, Call]:
    """Read the maps once and write the result once, into memory that is already there."""
    result = upstream_gradient(input, rois)
    source = input.new_ones((input.numel() + result.numel()) // 2)
    return "copy", functools.partial(torch.zeros_like(source).copy_, source)


# A float32 position past 128 is known to 1e-5 of a pixel, and each library rounds it in its own order.
compare: Callable[[Any, Any], None] = functools.partial(assert_close, rtol=1e-4, atol=2e-4)
