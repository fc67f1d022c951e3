"""Deformable attention as Deformable DETR's extension has it, and as its copies in plain torch have it."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from mmops import _versions, use_backend
from mmops.ops.multi_scale_deform_attn import (
    Integers,
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn,
)

Attend: TypeAlias = Callable[..., Tensor]
# Returns None for a call that it leaves to the library.
Replacement: TypeAlias = Callable[..., Tensor | None]

# Elsewhere `reference` would run, which is no quicker than a library's own code.
_DEVICE_TYPES = ("cpu", "cuda") if importlib.util.find_spec("triton") else ("cpu",)


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    arguments = value, spatial_shapes, level_start_index, sampling_locations, attention_weights
    return MultiScaleDeformableAttnFunction.apply(*arguments)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """Return the gradients of the value, the locations and the weights."""
    levels = spatial_shapes.to(value.device), level_start_index.to(value.device)
    arguments = value, *levels, sampling_locations, attention_weights
    return torch.ops.mmops.multi_scale_deform_attn_backward(grad_output, *arguments, [True] * 3, None)


def attend(
    value: Tensor,
    spatial_shapes: Integers,
    locations: Tensor,
    weights: Tensor,
    starts: Tensor | None = None,
    points: list[int] | None = None,
) -> Tensor | None:
    """Do the work of a library's `grid_sample` loop, or return None if that should run."""
    # A traced or exported model is for somewhere else, which may not have mmops.
    if value.device.type not in _DEVICE_TYPES or torch.jit.is_tracing() or _versions.is_exporting():
        return None
    attended = multi_scale_deformable_attn(
        value, spatial_shapes, locations, weights, level_start_index=starts, points_per_level=points
    )
    return attended.to(torch.promote_types(value.dtype, torch.promote_types(locations.dtype, weights.dtype)))


def attend_levels(
    value: Tensor, value_spatial_shapes: Integers, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor | None:
    """Replaces the function that Deformable DETR wrote for tests, and that many have copied."""
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def checked_stand_in(stock: Attend, replacement: Replacement) -> Attend:
    """Return what to put in the place of `stock`. Raise unless the two take the same and give the same."""
    names, expected = (list(inspect.signature(each).parameters) for each in (stock, replacement))
    if names != expected:
        raise TypeError(f"{stock.__qualname__} takes {names}, and not {expected}")
    # `reference` compiles nothing, and the caller may be building a model on the meta device.
    with torch.device("cpu"), torch.no_grad(), use_backend("reference"):
        arguments = _small_call(names)
        ours, theirs = replacement(*arguments), stock(*arguments)
    if ours is not None and (ours.shape != theirs.shape or not torch.allclose(ours, theirs)):
        raise ValueError(f"{stock.__qualname__} gives other numbers than deformable attention")

    @functools.wraps(stock)
    def stand_in(*args: object, **kwargs: object) -> Tensor:
        attended = replacement(*args, **kwargs)
        return stock(*args, **kwargs) if attended is None else attended

    return stand_in


def _small_call(names: list[str]) -> list[object]:
    """Return arguments for these parameters: two levels, and some points beyond their edges."""
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.rand, generator=generator, dtype=torch.float64)
    samples = (2, 5, 2, 4) if "num_points_list" in names else (2, 5, 2, 2, 3)
    shapes = [(3, 4), (2, 1)]
    arguments = {
        "self": None,
        "value": draw(2, 14, 2, 3),
        "value_spatial_shapes": torch.tensor(shapes),
        "value_spatial_shapes_list": shapes,
        "level_start_index": torch.tensor([0, 12]),
        "sampling_locations": 1.4 * draw(*samples, 2) - 0.2,
        "attention_weights": draw(samples),
        "num_points_list": [3, 1],
        "method": "default",
        "im2col_step": 64,
    }
    return [arguments[name] for name in names]
