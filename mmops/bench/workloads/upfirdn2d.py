import torch
import torch.nn.functional as F

from mmops.bench.workload import Contest, Peer, Setup, workload
from mmops.ops.upfirdn2d import upsample2d


@workload("upfirdn2d/upsample", cpu=4, max_growth=12)
def upsample(setup: Setup) -> Contest:
    """StyleGAN2's filter of four taps."""
    maps = torch.randn(setup.batch * setup.scale, 128, 128, 128).to(setup.device)
    taps = torch.tensor([1.0, 3, 3, 1], device=setup.device) / 8
    weight = (4 * taps.outer(taps)).repeat(128, 1, 1, 1)
    return Contest(
        lambda: upsample2d(maps, taps),
        {"conv_transpose2d": Peer(lambda: lambda: F.conv_transpose2d(maps, weight, None, 2, 1, groups=128))},
        inputs=[maps],
    )
