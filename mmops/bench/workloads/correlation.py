from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.bench.workload import Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import compiled
from mmops.ops.correlation import Correlation

_REACH, _SIDE = 4, 9


def _maps(setup: Setup) -> list[Tensor]:
    return [torch.randn(setup.scale, 32, 96, 112).to(setup.device) for _ in range(2)]


def _banded(first: Tensor, second: Tensor) -> Tensor:
    """Multiply each run of 16 pixels by all that it can reach in a row, and keep the band."""
    (images, _, height, width), run = first.shape, 16
    own = first.permute(0, 2, 3, 1).unflatten(2, (-1, run)).contiguous()
    padded = F.pad(second, [_REACH] * 4).unfold(3, run + 2 * _REACH, run).permute(0, 2, 3, 1, 4).contiguous()
    bands = []
    for i in range(_SIDE):
        products = F.pad((own @ padded[:, i : i + height]).flatten(3), (0, run))
        bands.append(products.unflatten(3, (run, -1))[..., :_SIDE].permute(0, 4, 1, 2, 3))
    return torch.stack(bands, dim=1).view(images, _SIDE, _SIDE, height, width)


def _unfolded(first: Tensor, second: Tensor) -> Tensor:
    """The plain composition. It is quick only when compiled, and only forward."""
    moved = F.pad(second, [_REACH] * 4).unfold(2, first.shape[2], 1).unfold(3, first.shape[3], 1)
    return (first[:, :, None, None] * moved).sum(1)


@workload("correlation", cpu=4, max_growth=12)
def forward(setup: Setup) -> Contest:
    maps, layer = _maps(setup), Correlation(max_displacement=_REACH)
    peers = {
        "banded products": Peer(lambda: partial(_banded, *maps)),
        "compiled bands": Peer(lambda: partial(compiled(_banded), *maps)),
        "torch.compile": Peer(lambda: partial(compiled(_unfolded), *maps)),
    }
    return Contest(lambda: layer(*maps), peers, maps)


@workload("correlation/train", cpu=4, max_growth=12)
def train(setup: Setup) -> Contest:
    maps, layer = [each.requires_grad_() for each in _maps(setup)], Correlation(max_displacement=_REACH)
    upstream = torch.randn(setup.scale, _SIDE, _SIDE, 96, 112).to(setup.device)
    peers = {
        "banded products": Peer(lambda: training(partial(_banded, *maps), maps, upstream)),
        "compiled bands": Peer(lambda: training(partial(compiled(_banded), *maps), maps, upstream)),
    }
    return Contest(training(lambda: layer(*maps), maps, upstream), peers, [*maps, upstream])
