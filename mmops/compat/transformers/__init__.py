"""Runs the deformable attention of Hugging Face Transformers' models on mmops.

Each model's file has its own copy of one of three definitions. They are found by name, so that a model that
Transformers adds is served too.
"""

from __future__ import annotations

import gc
from types import ModuleType

from torch import Tensor, nn

from mmops.compat._attention import Attend, Replacement, attend, attend_levels, checked_stand_in
from mmops.compat._hooks import after_import, require
from mmops.ops.multi_scale_deform_attn import Integers

_LAYER = "MultiScaleDeformableAttention"
_KEPT_FUNCTION = "ms_deformable_attn_core"


def install() -> None:
    require("transformers")
    after_import("transformers.models.*.modeling_*", _patch)


def forward(
    self: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Integers,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor | None:
    """Replaces the layer's. The tables that are tensors lie on the device already."""
    shapes = value_spatial_shapes if isinstance(value_spatial_shapes, Tensor) else value_spatial_shapes_list
    return attend(value, shapes, sampling_locations, attention_weights, starts=level_start_index)


def _attend_uneven_levels(
    value: Tensor,
    value_spatial_shapes: Integers,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor | None:
    if method != "default":
        return None
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights, points=num_points_list)


_FUNCTIONS: dict[str, Replacement] = {
    "multi_scale_deformable_attention": attend_levels,
    "multi_scale_deformable_attention_v2": _attend_uneven_levels,
}


def _patch(module: ModuleType) -> None:
    members = vars(module)
    wanted = [name for name in members if name.lower().endswith(_LAYER.lower())]
    places: list[tuple[object, str, Replacement]] = [
        (module, name, replacement) for name, replacement in _FUNCTIONS.items() if name in members
    ]
    if isinstance(members.get(_LAYER), type):  # In 4.46, the name is that of a compiled extension, or None.
        places.append((members[_LAYER], "forward", forward))
    if not places and any(getattr(members[name], "__module__", None) == module.__name__ for name in wanted):
        raise LookupError(f"{wanted[0]} is there, but neither {_LAYER} nor {' nor '.join(_FUNCTIONS)}")
    stand_ins = [checked_stand_in(getattr(owner, name), replacement) for owner, name, replacement in places]
    for (owner, name, replacement), stand_in in zip(places, stand_ins, strict=True):
        if replacement is _attend_uneven_levels:
            _replace_in_layers(getattr(owner, name), stand_in)
        setattr(owner, name, stand_in)


def _replace_in_layers(stock: Attend, stand_in: Attend) -> None:
    """D-FINE's layers keep the function as an attribute, and nothing else leads to those that exist."""
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module) and vars(each).get(_KEPT_FUNCTION) is stock:
            setattr(each, _KEPT_FUNCTION, stand_in)
