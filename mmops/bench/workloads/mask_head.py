"""A mask head's pooling: few RoIs from large NCHW maps, which a GPU must not transpose."""

import functools

import torch

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.roi_align import roi_align


def _contest(train: bool, setup: Setup) -> Contest:
    input = torch.randn(2, 256, 200, 336, device=setup.device, requires_grad=train)
    rois, upstream = (
        _rois.random_rois(setup, 100, 16, 112),
        torch.randn(100, 256, 14, 14, device=setup.device),
    )
    rois[:, 0] %= 2

    def timed(forward: Call) -> Call:
        return training(forward, [input], upstream) if train else forward

    def torchvision() -> Call:
        from torchvision.ops import roi_align

        return timed(lambda: roi_align(input, rois, 14, 1 / 4, 0, aligned=True))

    ours = timed(lambda: roi_align(input, rois, 14, 1 / 4))
    return Contest(ours, {"torchvision": Peer(torchvision)}, inputs=[input, rois], compare=_rois.compare)


workload("roi_align/mask_head", cuda=1)(functools.partial(_contest, False))
workload("roi_align/mask_head_train", cuda=1)(functools.partial(_contest, True))
