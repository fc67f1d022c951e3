"""The box head of an FPN. The peer is mmops itself, called a level at a time as detectors' extractors do."""

import functools
from collections.abc import Sequence

from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads import _rois
from mmops.ops.pyramid_roi_align import pyramid_roi_align
from mmops.ops.roi_align import roi_align


def _level_by_level(levels: Sequence[Tensor], rois: Tensor) -> Tensor:
    level_of_roi = _rois.pyramid_level(rois)
    pooled = levels[0].new_empty(len(rois), levels[0].shape[1], _rois.SIZE, _rois.SIZE)
    for number, (level, scale) in enumerate(zip(levels, _rois.PYRAMID_SCALES, strict=True)):
        chosen = (level_of_roi == number).nonzero().squeeze(1)
        pooled[chosen] = roi_align(level, rois[chosen], _rois.SIZE, scale)
    return pooled


def _contest(train: bool, setup: Setup) -> Contest:
    levels, rois = _rois.pyramid_and_rois(setup)
    upstream = _rois.upstream_gradient(levels[0], rois)

    def timed(forward: Call) -> Call:
        return training(forward, [each.requires_grad_() for each in levels], upstream) if train else forward

    return Contest(
        timed(lambda: pyramid_roi_align(levels, rois, _rois.SIZE, _rois.PYRAMID_SCALES)),
        {"a call a level": Peer(lambda: timed(lambda: _level_by_level(levels, rois)))},
        inputs=[*levels, rois, *[upstream] * train],
        compare=_rois.compare,
    )


for _name, _train in (("forward", False), ("train", True)):
    workload(f"pyramid_roi_align/{_name}", cpu=1.5, cuda=1.5, max_growth=12)(
        functools.partial(_contest, _train)
    )
