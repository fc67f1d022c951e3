"""The sampling ops that no other library has, at the sizes of the models that use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops import ops
from mmops.bench.workload import Call, Contest, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.bench.workloads._peers import on_reference

# The call, and its tensors: first those that get a gradient, then the others.
_Problem = tuple[Call, list[Tensor], list[Tensor]]


def _forward_and_train(
    op: str, compare_gradients: Callable[[Any, Any], None] = _rois.compare
) -> Callable[[Callable[[Setup], _Problem]], None]:
    def register(pose: Callable[[Setup], _Problem]) -> None:
        @workload(f"{op}/forward", cpu=5, cuda=5, max_growth=12)
        def forward(setup: Setup) -> Contest:
            call, leaves, others = pose(setup)
            return Contest(call, on_reference(call), [*leaves, *others], compare=_rois.compare)

        @workload(f"{op}/train", cpu=5, cuda=5, max_growth=12)
        def train(setup: Setup) -> Contest:
            call, leaves, others = pose(setup)
            upstream = torch.randn_like(call())
            step = training(call, [each.requires_grad_() for each in leaves], upstream)
            return Contest(step, on_reference(step), [*leaves, *others, upstream], compare=compare_gradients)

    return register


def _pixel_centres(images: int, height: int, width: int) -> Tensor:
    """Return y and x, `(images, height, width, 2)`."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([rows, columns], dim=2).float().expand(images, -1, -1, -1)


@_forward_and_train("rotated_feature_align")
def _refine_features(setup: Setup) -> _Problem:
    """R3Det's second level on 1024x1024 images, with boxes of 32 to 128 pixels, at their corners too."""
    images = setup.batch * setup.scale
    centres = 16 * (_pixel_centres(images, 64, 64) + torch.randn(images, 64, 64, 2))
    sides, angles = 32 + 96 * torch.rand(images, 64, 64, 2), torch.pi * torch.rand(images, 64, 64, 1)
    boxes = torch.cat([centres, sides, angles], dim=3).to(setup.device)
    features = torch.randn(images, 256, 64, 64).to(setup.device)
    return lambda: ops.rotated_feature_align(features, boxes, 1 / 16, 5), [features], [boxes]


def _same_but_for_near_ties(theirs: tuple[Tensor], ours: tuple[Tensor]) -> None:
    """Among millions of maxima, a rounding decides a few. Their gradient then goes to the other sample."""
    differs = ~torch.isclose(theirs[0], ours[0], rtol=1e-4, atol=2e-4)
    assert differs.sum() <= 1e-5 * differs.numel(), f"{differs.sum()} values of the gradient differ"


@_forward_and_train("border_align", _same_but_for_near_ties)
def _align_borders(setup: Setup) -> _Problem:
    """BorderDet's regression branch on its second level: a box around each pixel, and 10 steps a side."""
    images = setup.batch * setup.scale
    centres = _pixel_centres(images, 50, 84).flip(3).flatten(1, 2)
    before, after = 1 + 7 * torch.rand(2, *centres.shape)
    boxes = torch.cat([centres - before, centres + after], dim=2).to(setup.device)
    input = torch.randn(images, 4 * 128, 50, 84).to(setup.device)
    return lambda: ops.border_align(input, boxes, 10), [input], [boxes]


@_forward_and_train("bezier_align")
def _straighten_text(setup: Setup) -> _Problem:
    """ABCNet's recognition head: 64 bent words an image, each pooled to 8x32."""
    input, rois = _rois.map_and_rois(setup)
    image, x1, y1, x2, y2 = rois[::8].split(1, dim=1)
    x = x1 + (x2 - x1) * rois.new_tensor([0, 1, 2, 3, 3, 2, 1, 0]) / 3
    bends = (y2 - y1) * torch.rand(len(x), 4).to(rois) * 0.7
    y = y1 + torch.cat([bends, bends.flip(1) + 0.3 * (y2 - y1)], dim=1)
    beziers = torch.cat([image, torch.stack([x, y], dim=2).flatten(1)], dim=1)
    return lambda: ops.bezier_align(input, beziers, (8, 32), _rois.SCALE), [input], [beziers]


@_forward_and_train("prroi_pool")
def _pool_precisely(setup: Setup) -> _Problem:
    """The maps and RoIs of `roi_align`. In training the RoIs get their gradient too."""
    features, rois = _rois.map_and_rois(setup)
    return lambda: ops.prroi_pool(features, rois, _rois.SIZE, _rois.SCALE), [features, rois], []
