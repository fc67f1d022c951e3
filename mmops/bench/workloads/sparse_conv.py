"""Layers of SECOND's and CenterPoint's backbones. Every contender builds its neighbour lists in the call."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._scenes import lidar
from mmops.ops.sparse_conv import SparseConv3d, SubMConv3d
from mmops.ops.sparse_ops import get_conv_output_size, get_indice_pairs
from mmops.ops.sparse_pool import SparseMaxPool3d
from mmops.ops.sparse_structure import SparseConvTensor
from mmops.testing import assert_close


class Level(NamedTuple):
    """The sites of a detector's voxels, after `halvings` convolutions of stride 2."""

    scan: str
    voxel: tuple[float, float, float]
    lows: tuple[float, float, float]
    cells: tuple[int, int, int]
    halvings: int = 0


_SECOND = Level("kitti", (0.05, 0.05, 0.1), (0, -40, -3), (1408, 1600, 40))
_CENTERPOINT = Level("nus", (0.075, 0.075, 0.2), (-54, -54, -5), (1440, 1440, 40))
_SUBMANIFOLD, _HALVING = {"kernel_size": 3}, {"kernel_size": 3, "stride": 2, "padding": 1}


def _keys(sites: Tensor, shape: list[int]) -> Tensor:
    return (sites * sites.new_tensor([math.prod(shape[axis:]) for axis in range(4)], dtype=torch.int64)).sum(
        1
    )


def _distinct(keys: Tensor, shape: list[int]) -> tuple[Tensor, Tensor]:
    """Return the distinct sites in order, and each key's row among them."""
    keys, rows = keys.unique(return_inverse=True)
    inner = [keys // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(3)]
    return torch.stack([keys // math.prod(shape), *inner], 1).int(), rows


def _halved(sites: Tensor, shape: list[int]) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
    """In plain torch, the sites and the grid after `_HALVING`, and each tap's input and output rows."""
    shape, inputs, keys = get_conv_output_size(shape, [3] * 3, [2] * 3, [1] * 3, [1] * 3), [], []
    limits = 2 * sites.new_tensor(shape)
    for tap in itertools.product(range(3), repeat=3):
        moved = sites[:, 1:] + 1 - sites.new_tensor(tap)
        inputs.append(((moved & 1 == 0) & (moved < limits)).all(1).nonzero()[:, 0])
        keys.append(_keys(torch.cat([sites[inputs[-1], :1], moved[inputs[-1]] >> 1], 1), shape))
    sites, outputs = _distinct(torch.cat(keys), shape)
    return sites, shape, list(zip(inputs, outputs.split([len(each) for each in inputs]), strict=True))


def _own_pairs(sites: Tensor, shape: list[int]) -> list[tuple[Tensor, Tensor]]:
    """In plain torch, each tap's rows for `_SUBMANIFOLD`. Half of the taps mirror the others."""
    padded, pairs = [size + 1 for size in shape], []
    keys, rows = _keys(sites, padded).sort()
    for z, y, x in itertools.islice(itertools.product((-1, 0, 1), repeat=3), 13):
        wanted = keys + (z * padded[1] + y) * padded[2] + x
        places = torch.searchsorted(keys, wanted)
        found = (keys[places] == wanted).nonzero()[:, 0]
        pairs.append((rows[places[found]], rows[found]))
    return [*pairs, (rows, rows), *[pair[::-1] for pair in reversed(pairs)]]


@functools.cache
def _sites(level: Level) -> tuple[Tensor, list[int]]:
    """Voxels come in no order, and a strided layer's outputs sorted."""
    cells = ((lidar(level.scan).points[:, :3] - torch.tensor(level.lows)) / torch.tensor(level.voxel)).floor()
    cells = cells[((cells >= 0) & (cells < torch.tensor(level.cells))).all(1)].int().flip(1)
    shape = [level.cells[2] + 1, level.cells[1], level.cells[0]]
    sites, _ = _distinct(_keys(nn.functional.pad(cells, (1, 0)), shape), shape)
    sites = sites[torch.randperm(len(sites), generator=torch.Generator().manual_seed(0))]
    for _ in range(level.halvings):
        sites, shape, _ = _halved(sites, shape)
    return sites, shape


def _input(setup: Setup, level: Level, channels: int) -> SparseConvTensor:
    (sites, shape), batch = _sites(level), setup.scale * (1 if setup.device.type == "cpu" else setup.batch)
    indices = torch.cat([sites + sites.new_tensor([sample, 0, 0, 0]) for sample in range(batch)])
    features = torch.randn(len(indices), channels)
    return SparseConvTensor(features.to(setup.device), indices.to(setup.device), shape, batch)


def _composed(x: SparseConvTensor, weight: Tensor, is_strided: bool) -> Tensor:
    """Gather, GEMM and `index_add`, a tap at a time."""
    if is_strided:
        sites, _, pairs = _halved(x.indices, x.spatial_shape)
    else:
        sites, pairs = x.indices, _own_pairs(x.indices, x.spatial_shape)
    return _GatherGemmScatter.apply(x.features, weight, pairs, len(sites))


class _GatherGemmScatter(torch.autograd.Function):
    """With a backward of its own, since autograd's would fill a whole gradient for each tap."""

    @staticmethod
    def forward(ctx, features: Tensor, weight: Tensor, pairs: list, rows: int) -> Tensor:  # type: ignore[no-untyped-def]
        ctx.save_for_backward(features, weight)
        ctx.pairs, output = pairs, features.new_zeros(rows, weight.shape[-1])
        for (inputs, outputs), matrix in zip(pairs, weight.flatten(0, 2), strict=True):
            output.index_add_(0, outputs, features.index_select(0, inputs) @ matrix)
        return output

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        features, weight = ctx.saved_tensors
        grad_features, grad_weight = torch.zeros_like(features), []
        for (inputs, outputs), matrix in zip(ctx.pairs, weight.flatten(0, 2), strict=True):
            gathered = upstream.index_select(0, outputs)
            grad_features.index_add_(0, inputs, gathered @ matrix.T)
            grad_weight.append(features.index_select(0, inputs).T @ gathered)
        return grad_features, torch.stack(grad_weight).view_as(weight), None, None


def _spconv(x: SparseConvTensor, layer: nn.Module, *channels: int, **options: object) -> Peer:
    """The same layer in spconv. Its rows come in another order, so it is compared by `_in_our_order`."""

    def prepare() -> Call:
        import spconv.pytorch as spconv

        theirs = getattr(spconv, type(layer).__name__)(*channels, **options).to(x.features.device)
        theirs.load_state_dict({key: each.movedim(-1, 0) for key, each in layer.state_dict().items()})
        inputs = x.features, x.indices, x.spatial_shape, x.batch_size
        return torch.no_grad()(lambda: theirs(spconv.SparseConvTensor(*inputs)))

    return Peer(prepare, races=True)


def _in_our_order(result: Tensor | SparseConvTensor, is_strided: bool) -> Tensor:
    if isinstance(result, Tensor):
        return result
    order = _keys(result.indices, result.spatial_shape).argsort() if is_strided else slice(None)
    return result.features[order]


def _dense_gemm(x: SparseConvTensor, outputs: int, is_strided: bool, passes: int) -> tuple[str, Call]:
    """As many multiply-adds as the layer has, in products whose operands stay in the cache."""
    options = x.batch_size, x.spatial_shape, 3, 2, 1

    @functools.cache
    def operands() -> tuple[Tensor, Tensor, Tensor]:
        pairs = int(get_indice_pairs(x.indices, *options, subm=not is_strided)[2].sum())
        left = x.features.detach().new_ones(pairs // 27, x.features.shape[1])
        return left, left.new_ones(left.shape[1], outputs), left.new_empty(len(left), outputs)

    def multiply() -> None:
        left, right, product = operands()
        for _ in range(27 * passes):
            torch.mm(left, right, out=product)

    return "dense GEMM", multiply


def _convolution(
    level: Level, channels: tuple[int, int], is_strided: bool, train: bool, setup: Setup
) -> Contest:
    x, options = _input(setup, level, channels[0]), _HALVING if is_strided else _SUBMANIFOLD
    layer = (SparseConv3d if is_strided else SubMConv3d)(*channels, **options, bias=False)
    weight = layer.to(setup.device).requires_grad_(train).weight
    inputs = [x.features.requires_grad_(train), x.indices, weight]
    limit = _dense_gemm(x, channels[1], is_strided, 3 if train else 1)
    ours, composed = lambda: layer(x).features, lambda: _composed(x, weight, is_strided)
    if train:  # spconv's CPU build has no working backward.
        rows = len(_halved(x.indices, x.spatial_shape)[0] if is_strided else x.indices)
        leaves, upstream = [x.features, weight], torch.randn(rows, channels[1]).to(setup.device)
        peer = Peer(lambda: training(composed, leaves, upstream))
        return Contest(training(ours, leaves, upstream), {"torch": peer}, [*inputs, upstream], limit)
    peers = {"spconv": _spconv(x, layer, *channels, **options, bias=False), "torch": Peer(lambda: composed)}
    return Contest(ours, peers, inputs, limit, lambda a, b: assert_close(_in_our_order(a, is_strided), b))


for _name, _layer, _targets in (
    ("subm16", (_SECOND, (16, 16), False), (4, 5)),
    ("stride2", (_SECOND._replace(halvings=1), (32, 64), True), (3, 3)),
    ("subm64", (_CENTERPOINT._replace(halvings=2), (64, 64), False), (2, 2.5)),
):
    for _train, _target in zip((False, True), _targets, strict=True):
        _register = workload(
            f"sparse_convolution/{_name}{'_train' * _train}", cpu=_target, cuda=1, max_growth=12
        )
        _register(functools.partial(_convolution, *_layer, _train))


@workload("sparse_max_pool", cpu=3, cuda=1, max_growth=12)
def max_pool(setup: Setup) -> Contest:
    x, layer = _input(setup, _SECOND._replace(halvings=1), 32), SparseMaxPool3d(**_HALVING)
    x.features.abs_()  # spconv's maxima start from 0.

    def composed() -> Tensor:
        sites, _, pairs = _halved(x.indices, x.spatial_shape)
        inputs, outputs = (torch.cat(rows) for rows in zip(*pairs, strict=True))
        places, values = outputs[:, None].expand(-1, 32), x.features.index_select(0, inputs)
        return values.new_zeros(len(sites), 32).scatter_reduce_(0, places, values, "amax", include_self=False)

    return Contest(
        lambda: layer(x).features,
        {"spconv": _spconv(x, layer, **_HALVING), "torch": Peer(lambda: composed)},
        inputs=[x.features, x.indices],
        compare=lambda theirs, ours: assert_close(_in_our_order(theirs, True), ours),
    )
