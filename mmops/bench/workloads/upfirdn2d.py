from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.bench.workloads._peers import compiled
from mmops.ops.upfirdn2d import upsample2d


def _by_phases(maps: Tensor, taps: Tensor) -> Tensor:
    """Along each axis, even outputs take two of the four taps, and odd ones the others."""
    maps = F.pad(maps, [1] * 4)
    for axis in (3, 2):
        before, own, after = (maps.narrow(axis, start, maps.shape[axis] - 2) for start in range(3))
        phases = [before * taps[3] + own * taps[1], own * taps[2] + after * taps[0]]
        maps = torch.stack(phases, axis + 1).flatten(axis, axis + 1)
    return maps


@workload("upfirdn2d/upsample", cpu=4, max_growth=12)
def upsample(setup: Setup) -> Contest:
    """StyleGAN2's filter of four taps."""
    maps = torch.randn(setup.batch * setup.scale, 128, 128, 128).to(setup.device)
    taps = torch.tensor([1.0, 3, 3, 1], device=setup.device) / 8
    weight = (4 * taps.outer(taps)).repeat(128, 1, 1, 1)

    def transposed(layout: torch.memory_format) -> Call:
        return partial(
            F.conv_transpose2d, maps.contiguous(memory_format=layout), weight, None, 2, 1, groups=128
        )

    peers = {
        "conv_transpose2d": Peer(partial(transposed, torch.contiguous_format)),
        "conv_transpose2d, channels_last": Peer(partial(transposed, torch.channels_last)),
        "torch.compile": Peer(lambda: partial(compiled(_by_phases), maps, 2 * taps)),
    }
    return Contest(lambda: upsample2d(maps, taps), peers, inputs=[maps])
