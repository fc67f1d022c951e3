"""Running one sample, with its gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Op
from mmops._core.select import use_backend
from mmops.layout._containers import Batch, LayoutTensor, data_of, letters_of, with_data
from mmops.testing.sample import Sample

Restride = Callable[[Tensor], Tensor]


@dataclass
class Outcome:
    result: Any
    gradients: dict[int, Tensor]


def leaves_of(value: Any) -> list[Any]:
    """Return what lists, tuples and dicts hold, at any depth."""
    if isinstance(value, (list, tuple, dict)):
        return [
            leaf
            for each in (value.values() if isinstance(value, dict) else value)
            for leaf in leaves_of(each)
        ]
    return [value]


def tensors_in(value: Any) -> list[Tensor]:
    samples = [each for leaf in leaves_of(value) for each in (leaf if isinstance(leaf, Batch) else [leaf])]
    return [data_of(each) for each in samples if isinstance(each, (Tensor, LayoutTensor))]


def map_tensors(change: Restride, value: Any) -> Any:
    if isinstance(value, (Tensor, LayoutTensor)):
        return with_data(value, change(data_of(value)))
    if isinstance(value, Batch):
        return Batch([change(data_of(each)) for each in value], letters_of(value))
    if isinstance(value, dict):
        return {key: map_tensors(change, each) for key, each in value.items()}
    return (
        type(value)([map_tensors(change, each) for each in value]) if type(value) in (list, tuple) else value
    )


def differentiable_inputs(op: Op, sample: Sample) -> dict[int, Tensor]:
    """Return the sample's tensors that the op has gradients for, by their place among its tensors."""
    floats = {at: each for at, each in enumerate(tensors_in(sample.args)) if each.is_floating_point()}
    if not op.tensors:
        return floats
    dispatched = zip(op.tensors, op.normalise(*sample.args, **sample.kwargs), strict=False)
    wanted = [tensor for spec, tensor in dispatched if spec.grad]
    return {at: each for at, each in floats.items() if any(each is tensor for tensor in wanted)}


def restrided(sample: Sample, restride: Restride) -> Sample:
    args, kwargs = map_tensors(restride, (sample.args, sample.kwargs))
    return Sample(sample.name, args, kwargs)


def run(
    op: Op,
    backend: str,
    sample: Sample,
    restride: Restride = lambda tensor: tensor,
    function: Callable[..., Any] | None = None,
) -> Outcome:
    """Call the op, or `function` in its place, pinned to `backend`. Take its gradients outside the pin."""
    sample = restrided(sample, lambda tensor: restride(tensor).detach())
    inputs = {at: each.requires_grad_() for at, each in differentiable_inputs(op, sample).items()}
    with use_backend(backend):
        result = (function or op.public)(*sample.args, **sample.kwargs)
    if not inputs:
        return Outcome(result, {})
    outputs = [each for each in tensors_in(result) if each.requires_grad]
    if not outputs:
        raise AssertionError("the result does not require a gradient")
    upstream = [restride(_upstream_gradient(each, seed)) for seed, each in enumerate(outputs, 1)]
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream)
    return Outcome(result, dict(zip(inputs, gradients, strict=True)))


def _upstream_gradient(output: Tensor, seed: int) -> Tensor:
    """Draw eighths, which every float dtype holds exactly."""
    eighths = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(seed))
    return (eighths / 8).to(output.dtype).to(output.device)


def reversed_strides(tensor: Tensor) -> Tensor:
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def with_gaps(tensor: Tensor) -> Tensor:
    """Return the values as every second element of a larger tensor, from its second on."""
    return torch.stack([torch.ones_like(tensor), tensor], dim=-1)[..., 1]


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def expanded(tensor: Tensor) -> Tensor:
    """Repeat the second axis's first slice with stride 0. This changes the values."""
    return tensor[:, :1].expand_as(tensor) if tensor.dim() > 2 and tensor.is_floating_point() else tensor
