"""Pooling as detectors really call it. The target is only to be no slower than torchvision."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mmops.bench.onnx_peer import onnx_call
from mmops.bench.openvino_peer import openvino_call
from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.deform_roi_pool import deform_roi_pool
from mmops.ops.roi_align import roi_align
from mmops.testing import assert_close

# A feature map, its RoIs and its scale.
Level = tuple[Tensor, Tensor, float]


def _pyramid(setup: Setup) -> list[Level]:
    """Four levels of an FPN, each with the RoIs of its size, out of 512 an image."""
    maps, rois = _rois.pyramid_and_rois(setup)
    level = _rois.pyramid_level(rois)
    return [(maps[n], rois[level == n], scale) for n, scale in enumerate(_rois.PYRAMID_SCALES)]


def _one_map(
    setup: Setup, channels: int = 256, count: int = 1024, dtype: torch.dtype = torch.float32
) -> list[Level]:
    input, rois = _rois.map_and_rois(setup, channels)
    return [(input.to(dtype), rois[:count], _rois.SCALE)]


def _small_map(setup: Setup) -> list[Level]:
    return [(torch.randn(1, 4, 16, 16), torch.tensor([[0, 2.5, 3.5, 12.0, 13.0]]), 1.0)]


def _contest(make: Callable[[Setup], list[Level]], deform: bool, train: bool, setup: Setup) -> Contest:
    levels = make(setup)
    maps = [input.requires_grad_(train) for input, _, _ in levels]
    offsets = [
        torch.randn(len(rois), 2, 7, 7, device=setup.device, requires_grad=train) for _, rois, _ in levels
    ]
    upstream = [_rois.upstream_gradient(input, rois) for input, rois, _ in levels]

    def timed(forward: Call, trained: list[Tensor]) -> Call:
        return training(forward, trained, upstream) if train else forward

    def plain() -> list[Tensor]:
        return [roi_align(input, rois, 7, scale) for input, rois, scale in levels]

    def deformed() -> list[Tensor]:
        return [
            deform_roi_pool(x, rois, o, 7, scale) for (x, rois, scale), o in zip(levels, offsets, strict=True)
        ]

    def widened() -> list[Level]:
        """RoIs would not survive bfloat16, so the peers get float32 for free."""
        return [(x.float(), rois, scale) for x, rois, scale in levels]

    def torchvision() -> Call:
        from torchvision.ops import roi_align

        wide = widened()
        return timed(lambda: [roi_align(x, rois, 7, scale, 0, True) for x, rois, scale in wide], maps)

    def on_runtime(call: Callable[..., Call]) -> Call:
        calls = [_rois.on_runtime(call, *level) for level in widened()]
        return lambda: [each() for each in calls]

    peers = {"torchvision": Peer(torchvision, timed(plain, maps))}
    if not train:
        peers["onnxruntime"] = Peer(lambda: on_runtime(onnx_call), plain)
        peers["openvino"] = Peer(lambda: on_runtime(openvino_call), plain)
    rounding = torch.finfo(maps[0].dtype).eps
    return Contest(
        timed(deformed, maps + offsets) if deform else timed(plain, maps),
        peers,
        inputs=[*maps, *upstream * train],
        compare=functools.partial(assert_close, rtol=max(1e-4, rounding), atol=3e-4, check_dtype=False),
        target_of="torchvision",
    )


for _op in ("roi_align", "deform_roi_pool"):
    for _name, _make, _train, _target in (
        ("fpn", _pyramid, False, 1.0),
        ("fpn_train", _pyramid, True, 1.0),
        ("one_roi", functools.partial(_one_map, count=1), False, 1.0),
        ("3_channels", functools.partial(_one_map, channels=3), False, 1.0),
        ("2048_channels", functools.partial(_one_map, channels=2048, count=256), False, 1.0),
        ("bfloat16", functools.partial(_one_map, dtype=torch.bfloat16), False, 1.0),
        ("call_overhead", _small_map, False, 1 / 1.5),
    ):
        workload(f"{_op}/{_name}", cpu=_target)(
            functools.partial(_contest, _make, _op != "roi_align", _train)
        )
