import torch
from torch import Tensor

from mmops.bench.workload import Contest, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.deform_roi_pool import deform_roi_pool


def _inputs(setup: Setup) -> tuple[Tensor, Tensor, Tensor]:
    input, rois = _rois.map_and_rois(setup)
    return input, rois, torch.randn(len(rois), 2, _rois.SIZE, _rois.SIZE, device=setup.device)


@workload("deform_roi_pool/forward", cpu=22, cuda=2, max_growth=12)
def forward(setup: Setup) -> Contest:
    input, rois, offset = _inputs(setup)
    return Contest(
        lambda: deform_roi_pool(input, rois, offset, _rois.SIZE, _rois.SCALE),
        _rois.roi_align_peers(input, rois),
        inputs=[input, rois, offset],
        limit=_rois.copy_of_the_same_bytes(input, rois),
        compare=_rois.compare,
    )


@workload("deform_roi_pool/train", cpu=37, cuda=2, max_growth=12)
def train(setup: Setup) -> Contest:
    input, rois, offset = _inputs(setup)
    trained, upstream = (
        [input.requires_grad_(), offset.requires_grad_()],
        _rois.upstream_gradient(input, rois),
    )
    return Contest(
        training(lambda: deform_roi_pool(input, rois, offset, _rois.SIZE, _rois.SCALE), trained, upstream),
        _rois.roi_align_peers(input, rois, upstream),
        inputs=[input, rois, offset, upstream],
        compare=_rois.compare,
    )
