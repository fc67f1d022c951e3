"""Batch normalisation over the ranks of a process group, on any device and with any collective backend."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_bool, as_choice, as_float, as_int, check_tensor

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(nn.Module):
    """Normalise `(N, C, ...)` with the statistics of all ranks. In one process it is plain batch norm.

    Every rank must run forward and backward, but its batch may be empty: it then counts for nothing. The
    gradients of `weight` and `bias` are averaged over the ranks.

    Args:
        num_features: The channels.
        eps: Added to the variance.
        momentum: How far a step moves the running statistics. With None they are a plain average.
        affine: Learn a scale and a shift.
        track_running_stats: Keep running statistics, and use them in eval mode.
        group: The process group; by default all ranks.
        stats_mode: "default" weighs the ranks equally, "N" by their batch sizes.
    """

    # Not a subclass of torch's batch norm, because mmcv's is not: `norm_eval` and `norm_decay_mult` in a
    # config would begin to apply to it.
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        group: Any = None,
        stats_mode: str = "default",
    ) -> None:
        super().__init__()
        self.num_features = channels = as_int("num_features", num_features, 1)
        self.eps = as_float("eps", eps, 0.0)
        self.momentum = None if momentum is None else as_float("momentum", momentum, 0.0, 1.0)
        self.affine = as_bool("affine", affine)
        self.track_running_stats = track = as_bool("track_running_stats", track_running_stats)
        self.group = group
        self.stats_mode = as_choice("stats_mode", stats_mode, ("default", "N"))
        self.weight = nn.Parameter(torch.ones(channels)) if self.affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if self.affine else None
        self.register_buffer("running_mean", torch.zeros(channels) if track else None)
        self.register_buffer("running_var", torch.ones(channels) if track else None)
        self.register_buffer("num_batches_tracked", torch.tensor(0) if track else None)

    @property
    def group_size(self) -> int:
        return dist.get_world_size(self.group) if dist.is_available() and dist.is_initialized() else 1

    def reset_running_stats(self) -> None:
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    @takes_layouts("NC...", input="NC...")
    def forward(self, input: Tensor) -> Tensor:
        spatial = input.dim() - 2 if isinstance(input, Tensor) else 0
        check_tensor("input", input, ("N", self.num_features, *["size"] * spatial))
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        weight = x.new_ones(self.num_features) if self.weight is None else self.weight.to(x.dtype)
        bias = x.new_zeros(self.num_features) if self.bias is None else self.bias.to(x.dtype)
        if not self.training and self.running_mean is not None and self.running_var is not None:
            mean, variance = self.running_mean.to(x.dtype), self.running_var.to(x.dtype)
            return F.batch_norm(x, mean, variance, weight, bias, eps=self.eps).to(input.dtype)
        mean, variance, count, share = self._statistics(x.detach())
        self._track(mean, variance, count)
        return _Normalise.apply(x, weight, bias, mean, variance, share, self).to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the mean, variance and count of values, over all ranks, and the weight of a local value."""
        count = x.shape[0] * math.prod(x.shape[2:])
        mean = _channel_sums(x) / max(count, 1)
        variance = _channel_sums((x - _per_channel(mean, x)).square_()) / max(count, 1)
        vote = min(count, x.shape[0] if self.stats_mode == "N" else 1)
        local = torch.cat([mean, variance, x.new_full((1,), count), x.new_full((1,), vote)])
        ranks = [local]
        if self.group_size > 1:
            ranks = [torch.empty_like(local) for _ in range(self.group_size)]
            dist.all_gather(ranks, local, group=self.group)
        means, variances, counts, votes = torch.stack(ranks).split([self.num_features] * 2 + [1, 1], dim=1)
        all_votes = votes.sum().clamp(min=1)
        # Variances about each rank's own mean combine without cancellation, and in one collective.
        mean = (votes * means).sum(0) / all_votes
        variance = (votes * (variances + (means - mean).square())).sum(0) / all_votes
        return mean, variance, counts.sum(), vote / max(count, 1) / all_votes

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        # When no rank has a value nothing moves. This is arithmetic, as a branch would wait for the device.
        seen = count > 0
        self.num_batches_tracked.add_(seen)
        steps = self.num_batches_tracked.clamp(min=1).to(mean.dtype)
        momentum = seen.to(mean.dtype) * (1 / steps if self.momentum is None else self.momentum)
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.add_((new - running) * momentum)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"track_running_stats={self.track_running_stats}, stats_mode={self.stats_mode}"
        )


class _Normalise(torch.autograd.Function):
    """Normalises with given statistics, and carries every rank's gradient back through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        share: Tensor,
        module: SyncBatchNorm,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, (variance + module.eps).rsqrt(), share)
        ctx.group, ctx.ranks = module.group, module.group_size
        return F.batch_norm(x, mean, variance, weight, bias, eps=module.eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, share = ctx.saved_tensors
        centred = x - _per_channel(mean, x)
        sums = torch.stack([_channel_sums(grad * centred) * inverse_std, _channel_sums(grad)])
        if ctx.ranks > 1:
            dist.all_reduce(sums, group=ctx.group)
        grad_weight, grad_bias = sums.unbind()
        scale = weight * inverse_std
        grad_x = centred.mul_(_per_channel(-share * scale * inverse_std * grad_weight, x))
        grad_x.addcmul_(grad, _per_channel(scale, x)).sub_(_per_channel(share * scale * grad_bias, x))
        return grad_x, grad_weight / ctx.ranks, grad_bias / ctx.ranks, None, None, None, None


def _channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))
