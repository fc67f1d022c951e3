"""The RoIs of `roi_align`, turned. No peer turns them, so the peers pool them upright."""

import torch
from torch import Tensor

from mmops.bench.workload import Call, Contest, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.roi_align_rotated import roi_align_rotated


def _turned(input: Tensor, rois: Tensor) -> Call:
    image, low, high = rois.split([1, 2, 2], dim=1)
    turned = torch.cat([image, (low + high) / 2, high - low, torch.rand_like(image) * torch.pi], dim=1)
    return lambda: roi_align_rotated(input, turned, _rois.SIZE, _rois.SCALE)


@workload("roi_align_rotated/forward", cpu=7, max_growth=12)
def forward(setup: Setup) -> Contest:
    input, rois = _rois.map_and_rois(setup)
    return Contest(
        _turned(input, rois),
        _rois.roi_align_peers(input, rois),
        inputs=[input, rois],
        limit=_rois.copy_of_the_same_bytes(input, rois),
        compare=_rois.compare,
    )


@workload("roi_align_rotated/train", cpu=12, max_growth=12)
def train(setup: Setup) -> Contest:
    input, rois = _rois.map_and_rois(setup)
    upstream = _rois.upstream_gradient(input.requires_grad_(), rois)
    return Contest(
        training(_turned(input, rois), [input], upstream),
        _rois.roi_align_peers(input, rois, upstream),
        inputs=[input, rois, upstream],
        compare=_rois.compare,
    )
