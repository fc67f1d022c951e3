import torch
from torch import Tensor

from mmops.bench.workload import Contest, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.roi_align import roi_align


def _forward(input: Tensor, rois: Tensor) -> Contest:
    return Contest(
        lambda: roi_align(input, rois, _rois.SIZE, _rois.SCALE),
        _rois.roi_align_peers(input.contiguous(), rois),
        inputs=[input, rois],
        limit=_rois.copy_of_the_same_bytes(input, rois),
        compare=_rois.compare,
    )


@workload("roi_align/forward", cpu=25, cuda=2, max_growth=12)
def forward(setup: Setup) -> Contest:
    return _forward(*_rois.map_and_rois(setup))


@workload("roi_align/channels_last", cpu=35, cuda=2, max_growth=12)
def channels_last(setup: Setup) -> Contest:
    input, rois = _rois.map_and_rois(setup)
    return _forward(input.contiguous(memory_format=torch.channels_last), rois)


@workload("roi_align/train", cpu=46, cuda=2, max_growth=12)
def train(setup: Setup) -> Contest:
    input, rois = _rois.map_and_rois(setup)
    upstream = _rois.upstream_gradient(input.requires_grad_(), rois)
    return Contest(
        training(lambda: roi_align(input, rois, _rois.SIZE, _rois.SCALE), [input], upstream),
        _rois.roi_align_peers(input, rois, upstream),
        inputs=[input, rois, upstream],
        compare=_rois.compare,
    )
