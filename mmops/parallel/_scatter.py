"""Splitting a batch over devices.

One walk slices the tensors and plans each replica's containers. Then all tensors for a device go to its
kernel in one call, and the containers are built around the copies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mmops.ops._checks import as_int, with_older_names
from mmops.parallel._copies import scatter_op
from mmops.parallel._devices import Devices, as_devices
from mmops.parallel._plans import Planner, build, chunk_sizes

_takes_target_gpus = with_older_names(target_gpus="devices")


@scatter_op.function
@_takes_target_gpus
def scatter(inputs: Any, devices: Devices, dim: int = 0) -> list[Any]:
    """Split `inputs` over devices. It is differentiable, and copies no tensor that is in place already.

    Tensors split as `torch.chunk` does; one with no axes goes to every device. A `DataContainer` gives each
    device its chunk, and a `Batch` or a list of mmengine's data elements its samples. Containers keep their
    types, and anything else is passed to each replica.

    Args:
        inputs: A tensor, or containers of them to any depth.
        devices: Devices, their names or the accelerator's numbers; -1 is the CPU. One may come twice.
            mmcv's name for it, `target_gpus`, works too.
        dim: The batch axis of the tensors. A `LayoutTensor` that names an N axis splits along that.

    Returns:
        One part for each device that is needed, in order: 5 rows over 4 devices use 3.
    """
    return [part for (part,) in scatter_named({"inputs": inputs}, as_devices(devices), as_int("dim", dim))]


@_takes_target_gpus
def scatter_kwargs(
    inputs: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, devices: Devices, dim: int = 0
) -> tuple[tuple[tuple[Any, ...], ...], tuple[dict[str, Any], ...]]:
    """Split a call's arguments as `scatter` does, and return each replica's arguments and keywords."""
    if not isinstance(inputs, tuple | list | None):
        raise TypeError(f"inputs must be a tuple of arguments, got {type(inputs).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or None, got {type(kwargs).__name__}")
    calls = scatter_call(inputs or (), kwargs or {}, as_devices(devices), as_int("dim", dim))
    return tuple(args for args, _ in calls), tuple(keywords for _, keywords in calls)


def scatter_call(
    args: Sequence[Any], kwargs: Mapping[str, Any], devices: list[torch.device], dim: int, apart: bool = False
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    # By position, since arguments that all happen to be data elements are no list of samples.
    parts = scatter_named({"inputs": dict(enumerate(args)), "kwargs": dict(kwargs)}, devices, dim, apart)
    return [(tuple(by_position.values()), keywords) for by_position, keywords in parts]


def scatter_named(
    values: dict[str, Any], devices: list[torch.device], dim: int, apart: bool = False
) -> list[list[Any]]:
    """Split several values together. Their keys name them in errors.

    With `apart`, only the first replica may get views. Autograd counts the changes to all views of a tensor
    together, so a replica that changed its own in place would spoil another's backward.
    """
    planner = Planner(len(devices), dim, [])
    plans = [planner.plan(value, name, None) for name, value in values.items()]
    if planner.collated and planner.collated != chunk_sizes(sum(planner.collated), len(devices)):
        # A short last batch: `collate` filled the first devices, and the plain tensors must follow suit.
        planner = Planner(len(devices), dim, planner.collated)
        plans = [planner.plan(value, name, None) for name, value in values.items()]
    parts = []
    for replica in range(planner.replicas_needed()):
        device, outbox = devices[replica], planner.outbox(replica)
        moved = scatter_op(outbox, device)
        if apart and replica:
            moved = [new.clone() if new is old else new for new, old in zip(moved, outbox, strict=True)]
        parts.append([build(plan, replica, moved, device) for plan in plans])
    return parts
