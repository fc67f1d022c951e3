"""The time that a call on the `cuda` backend spends on the host. It needs Triton, but no GPU.

The tensors are tiny and on the CPU. Kernels are compiled, and launched as far as Triton's C launcher, which
does nothing here. The peer is torchvision's whole call on the same tensors, its kernel included.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

import mmops
from mmops import ops
from mmops.bench.measure import Result, median_ms
from mmops.bench.workload import Call, training

GROUP = "host_time"
_TARGET = 1 / 3

# Takes `mmops.ops` or `torchvision.ops`, and returns the call to time.
Build = Callable[[Any], Call]


def _maybe_trained(forward: Call, inputs: list[torch.Tensor], train: bool) -> Call:
    if not train:
        return forward
    for each in inputs:
        each.requires_grad_()
    return training(forward, inputs, torch.ones_like(forward()))


def _pooling(name: str, train: bool = False) -> Build:
    def build(library: Any) -> Call:
        maps, rois = torch.randn(1, 16, 8, 8), torch.tensor([[0.0, 1, 1, 5, 6]])
        pool = getattr(library, name)
        return _maybe_trained(lambda: pool(maps, rois, 2, 1.0), [maps], train)

    return build


def _suppression(batched: bool) -> Build:
    def build(library: Any) -> Call:
        corners, scores, labels = torch.rand(8, 2) * 20, torch.rand(8), torch.arange(8) % 2
        boxes = torch.cat([corners, corners + 5], dim=1)
        if not batched:
            return lambda: library.nms(boxes, scores, 0.5)
        threshold = {"iou_threshold": 0.5} if library is ops else 0.5
        return lambda: library.batched_nms(boxes, scores, labels, threshold)

    return build


def _convolution(train: bool = False) -> Build:
    def build(library: Any) -> Call:
        maps, offset, mask = (torch.rand(1, channels, 2, 2) for channels in (16, 18, 9))
        weight = torch.randn(16, 16, 3, 3)

        def forward() -> torch.Tensor:
            if library is ops:
                return ops.modulated_deform_conv2d(maps, offset, mask, weight, None, 1, 1)
            return library.deform_conv2d(maps, offset, weight, None, 1, 1, mask=mask)

        return _maybe_trained(forward, [maps, offset, mask, weight], train)

    return build


def _focal_loss(library: Any) -> Call:
    logits, labels = torch.randn(8, 4), torch.arange(8) % 4
    if library is ops:
        return lambda: ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "sum")
    targets = torch.eye(4)[labels]
    return lambda: library.sigmoid_focal_loss(logits, targets, 0.25, 2.0, "sum")


ROWS: dict[str, Build] = {
    f"{GROUP}/roi_align": _pooling("roi_align"),
    f"{GROUP}/roi_align_train": _pooling("roi_align", train=True),
    f"{GROUP}/roi_pool": _pooling("roi_pool"),
    f"{GROUP}/nms": _suppression(batched=False),
    f"{GROUP}/batched_nms": _suppression(batched=True),
    f"{GROUP}/modulated_deform_conv2d": _convolution(),
    f"{GROUP}/modulated_deform_conv2d_train": _convolution(train=True),
    f"{GROUP}/sigmoid_focal_loss": _focal_loss,
}


def why_not_measurable() -> str | None:
    """Return why these rows can't be measured on this machine, or None."""
    from mmops.backends import cuda

    if cuda.INTERPRETED:
        return "TRITON_INTERPRET replaces the compiler"
    return "this build of Triton is for ROCm" if torch.version.hip else cuda.why_no_triton()


def measure_host_time(name: str, seconds: float) -> Result:
    """Time one of `ROWS`. No kernel runs, so there are no results to compare."""
    from mmops.bench.stand_in import IdleDriver, standing_in

    result = Result(name, _TARGET)
    with standing_in(IdleDriver()), mmops.use_backend("cuda"):
        calls = {"mmops": ROWS[name](ops)}
        try:
            calls["torchvision"] = ROWS[name](importlib.import_module("torchvision.ops"))
        except ImportError as error:
            result.absent_peers["torchvision"] = str(error)
        times = median_ms(calls, torch.device("cpu"), seconds)
    result.ms, result.peers_ms = times.pop("mmops"), times
    result.ratio = times["torchvision"] / result.ms if times else None
    return result
