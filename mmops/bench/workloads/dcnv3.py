"""DCNv3 in the second stage of InternImage-T, on a 512x512 image. DCNv4 runs the same kernels."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from mmops.bench.workload import Contest, Peer, Setup, training, workload
from mmops.ops.dcnv3 import dcnv3

_SIDE, _GROUPS, _CHANNELS, _POINTS = 64, 8, 16, 9


def _with_grid_sample(input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    """What InternImage runs without its extension, here with channels last and pixels inmost."""
    pixels, taps = (torch.arange(count, device=input.device) for count in (_SIDE, 3))
    centres = torch.cartesian_prod(pixels, pixels).flip(1) + torch.cartesian_prod(taps, taps)[:, None] - 0.5
    moved = centres + offset.view(len(input), -1, _GROUPS, _POINTS, 2).permute(0, 2, 3, 1, 4).flatten(0, 1)
    maps = input.unflatten(3, (_GROUPS, _CHANNELS)).movedim(3, 1).flatten(0, 1).permute(0, 3, 1, 2)
    samples = grid_sample(maps, moved * (2 / _SIDE) - 1, align_corners=False)
    weights = mask.view(len(input), -1, _GROUPS, _POINTS).permute(0, 2, 3, 1).flatten(0, 1)
    return (samples * weights[:, None]).sum(2).view(len(input), -1, _SIDE, _SIDE).movedim(1, 3).contiguous()


def _contest(setup: Setup, trains: bool) -> Contest:
    groups = (setup.batch * setup.scale, _SIDE, _SIDE, _GROUPS)
    # No point lies on a pixel's centre line, where rounding would decide which slope it gets.
    offset = torch.randn(*groups, 2 * _POINTS).round() + torch.empty(*groups, 2 * _POINTS).uniform_(
        0.01, 0.99
    )
    tensors = torch.randn(*groups, _CHANNELS), offset, torch.randn(*groups, _POINTS).softmax(4)
    inputs = input, offset, mask = [
        each.flatten(3).to(setup.device).requires_grad_(trains) for each in tensors
    ]

    def ours() -> Tensor:
        return dcnv3(input, offset, mask, groups=_GROUPS)

    def peer() -> Tensor:
        return _with_grid_sample(input, offset, mask)

    if not trains:
        return Contest(ours, {"grid_sample": Peer(lambda: peer)}, inputs=inputs)
    upstream = torch.randn_like(input)
    peers = {"grid_sample": Peer(lambda: training(peer, inputs, upstream))}
    return Contest(training(ours, inputs, upstream), peers, inputs=[*inputs, upstream])


@workload("dcnv3/forward", cpu=5, cuda=2, max_growth=12)
def forward(setup: Setup) -> Contest:
    return _contest(setup, trains=False)


@workload("dcnv3/train", cpu=5, cuda=2, max_growth=12)
def train(setup: Setup) -> Contest:
    return _contest(setup, trains=True)
