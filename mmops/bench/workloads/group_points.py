"""Moving features between points, at the sizes of VoteNet, PV-RCNN, PointRCNN and PAConv."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmops import ops
from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import on_reference_and_compiled

Inputs = tuple[Sequence[Tensor], Sequence[Tensor]]


def _workloads(
    name: str,
    op: Callable[..., Tensor],
    in_torch: Callable[..., Call] | None = None,
    composition: Callable[..., Tensor] | None = None,
    **targets: float,
) -> Callable[[Callable], Callable]:
    """Register a forward and a training workload. The function makes differentiable inputs, and the rest.

    From those, `in_torch` prepares the call of a function of torch's that does the same.
    `composition` is compiled in place of a `reference` that can't be.
    """

    def register(make: Callable[[int], Inputs]) -> Callable[[int], Inputs]:
        def contest(setup: Setup, trains: bool) -> Contest:
            features, rest = (
                [each.to(setup.device) for each in part] for part in make(setup.batch * setup.scale)
            )
            call = functools.partial(op, *(each.requires_grad_(trains) for each in features), *rest)
            upstream = [torch.randn_like(call())] if trains else []
            ours = training(call, features, upstream) if trains else call
            result = torch.empty_like(call())
            limit = (
                None
                if trains
                else ("read, fill", lambda: ([each.sum() for each in features], result.zero_()))
            )
            peers = on_reference_and_compiled(op.__name__, ours, composition)
            if in_torch:
                theirs = in_torch(*features, *rest)
                peers["torch"] = Peer(lambda: training(theirs, features, upstream) if trains else theirs)
            return Contest(ours, peers, [*features, *rest, *upstream], limit, target_of="reference")

        for variant, trains in ((name, False), (f"{name}-train", True)):
            workload(variant, max_growth=12, model_of=None, **targets)(
                functools.partial(contest, trains=trains)
            )
        return make

    return register


def _indices(points: int, *shape: int) -> Tensor:
    return torch.randint(points, shape, dtype=torch.int32)


def _gather(features: Tensor, indices: Tensor) -> Call:
    at = indices.long().flatten(1)[:, None].expand(-1, features.shape[1], -1)
    return lambda: features.gather(2, at).unflatten(2, indices.shape[1:])


@_workloads("grouping_operation/votenet", ops.grouping_operation, _gather, cpu=5, cuda=1)
def grouping(batch: int) -> Inputs:
    return [torch.randn(batch, 128, 2048)], [_indices(2048, batch, 1024, 32)]


@_workloads("grouping_operation/stacked", ops.grouping_operation, cpu=5, cuda=1)
def stacked_grouping(batch: int) -> Inputs:
    counts = [torch.full((batch,), rows, dtype=torch.int32) for rows in (2048, 27_648)]
    return [torch.randn(batch * 2048, 16)], [_indices(2048, batch * 27_648, 16), *counts]


@_workloads("gather_points/3dssd", ops.gather_points, _gather, cpu=5, cuda=1)
def gathering(batch: int) -> Inputs:
    return [torch.randn(batch, 128, 4096)], [_indices(4096, batch, 1024)]


@_workloads("three_interpolate/pointrcnn", ops.three_interpolate, cpu=5, cuda=1)
def interpolation(batch: int) -> Inputs:
    return [torch.randn(batch, 256, 4096)], [_indices(4096, batch, 16384, 3), torch.rand(batch, 16384, 3)]


def _mixed(scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor) -> Tensor:
    clouds = torch.arange(len(points), device=points.device)[:, None, None]
    differences = points[clouds, indices] - centres[clouds, indices[..., :1]]
    return (scores[..., None] * differences).sum(3).permute(0, 3, 1, 2).contiguous()


@_workloads("assign_score_withk/paconv", ops.assign_score_withk, None, _mixed, cpu=5, cuda=1)
def mixing(batch: int) -> Inputs:
    features = [torch.randn(batch, 1024, 16, 64) for _ in range(2)]
    return [torch.rand(batch, 256, 32, 16), *features], [_indices(1024, batch, 256, 32).long()]
