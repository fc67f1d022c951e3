"""Joining what the replicas returned."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.layout import Batch, LayoutTensor
from mmops.ops._checks import as_int
from mmops.parallel._containers import (
    BATCH,
    DATA_CONTAINER,
    ELEMENT,
    SEQUENCES,
    TAGGED,
    TENSOR,
    TUPLE,
    Kind,
    Path,
    batch_axis,
    holds_itself,
    is_instances,
    is_sample_list,
    kind_of,
    spell,
)
from mmops.parallel._copies import gather_op
from mmops.parallel._data_container import with_data
from mmops.parallel._devices import Device, as_device


@gather_op.function
def gather(outputs: Iterable[Any], device: Device, dim: int = 0) -> Any:
    """Join the outputs of replicas on one device. It is differentiable, and undoes `scatter`.

    Tensors are concatenated, and those with no axes stacked. `Batch`es and lists of mmengine's data elements
    are concatenated; other containers are joined item by item, and keep their types. Any other value comes
    back once if all replicas agree on it, and else as a list with each replica's. One output is only moved.

    Args:
        outputs: One for each replica, all of the same structure.
        device: A device, its name or the accelerator's number; -1 is the CPU.
        dim: The batch axis of the tensors.
    """
    if isinstance(outputs, Tensor | dict | str) or not isinstance(outputs, Iterable):
        raise TypeError(f"outputs must be a list with each replica's output, got {type(outputs).__name__}")
    outputs = list(outputs)
    if not outputs:
        raise ValueError("outputs must hold the output of at least one replica, got none")
    return _Joiner(as_device(device), as_int("dim", dim)).join(outputs, "outputs[*]")


class _Joiner:
    """One walk over all outputs side by side."""

    def __init__(self, device: torch.device, dim: int) -> None:
        self.device, self.dim = device, dim
        self._open: set[int] = set()

    def join(self, values: list[Any], path: Path) -> Any:
        first = values[0]
        kind = kind_of(type(first))
        for value in values[1:]:
            if kind_of(type(value)) is not kind:
                raise _differs(path, "type", [type(each).__name__ for each in values])
        if kind is None:
            return _common(values)
        if kind is TENSOR:
            return self._tensors(values, path, self.dim)
        if id(first) in self._open:
            raise holds_itself(path)
        self._open.add(id(first))
        joined = self._containers(kind, values, path)
        self._open.remove(id(first))
        return joined

    def _tensors(self, tensors: list[Tensor], path: Path, dim: int) -> Tensor:
        if len(tensors) == 1:
            return gather_op(tensors, self.device, dim)
        if all(each.dim() == 0 for each in tensors):
            tensors, dim = [each.unsqueeze(0) for each in tensors], 0
        shapes = [tuple(each.shape) for each in tensors]
        if not all(-len(shape) <= dim < len(shape) for shape in shapes):
            raise ValueError(f"{spell(path)} must have a dim {dim} to be joined along, got shapes {shapes}")
        dim %= len(shapes[0])
        if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
            raise _differs(path, f"shape, but for dim {dim},", shapes)
        if len({each.dtype for each in tensors}) > 1:
            raise _differs(path, "dtype", [each.dtype for each in tensors])
        return gather_op(tensors, self.device, dim)

    def _containers(self, kind: Kind, containers: list[Any], path: Path) -> Any:
        first = containers[0]
        if kind is DATA_CONTAINER:
            return with_data(first, self._contents(containers, path))
        if kind in (TAGGED, BATCH):
            return self._with_layout(kind, containers, path)
        if len(containers) > 1:
            if kind in SEQUENCES and _are_sample_lists(containers):
                return self.join([type(first)(itertools.chain(*containers))], path)
            if is_instances(kind, first):
                joined = first.cat([self._items(kind, [each], path) for each in containers])
                return kind.replace(joined, _common_metainfo(containers, path))
        return self._items(kind, containers, path)

    def _with_layout(self, kind: Kind, values: list[Any], path: Path) -> Any:
        if kind is BATCH:  # One with no samples may not know its layout.
            values = [each for each in values if len(each)] or values[:1]
        layout = values[0].layout
        if any(each.layout != layout for each in values):
            raise _differs(path, "layout", [each.layout for each in values])
        if kind is BATCH:
            return self._items(kind, [Batch(itertools.chain(*values), layout)], path)
        data = self._tensors([each.data for each in values], path, batch_axis(values[0], self.dim))
        return LayoutTensor(data, layout if data.dim() == len(layout) else "N")

    def _items(self, kind: Kind, containers: list[Any], path: Path) -> Any:
        tables = [dict(kind.items(each)) for each in containers]
        if any(table.keys() != tables[0].keys() for table in tables):
            if kind in SEQUENCES:
                raise _differs(path, "length", [len(table) for table in tables])
            raise _differs(path, "keys", [list(table) for table in tables])
        changes = {}
        for key, item in tables[0].items():
            items = [table[key] for table in tables]
            if kind is ELEMENT and kind_of(type(item)) is None and hasattr(item, "to"):
                items = [each.to(self.device) for each in items]  # Such as MMDetection's boxes.
            if (joined := self.join(items, (path, kind, key))) is not item:
                changes[key] = joined
        if kind is ELEMENT and len(containers) > 1:
            changes.update(_common_metainfo(containers, path))
        return containers[0] if kind is TUPLE and not changes else kind.replace(containers[0], changes)

    def _contents(self, containers: list[Any], path: Path) -> Any:
        """Join the data of `DataContainer`s. Lists of chunks become one list."""
        data = [each.data for each in containers]
        if all(isinstance(each, list | tuple) for each in data):
            data = [list(itertools.chain(*data))]
        return _common(data) if containers[0].cpu_only else self.join(data, path)


def _are_sample_lists(sequences: list[Any]) -> bool:
    filled = [each for each in sequences if each]
    return bool(filled) and all(is_sample_list(each) for each in filled)


def _common_metainfo(elements: list[Any], path: Path) -> dict[str, Any]:
    keys = [sorted(each.metainfo_keys()) for each in elements]
    if any(each != keys[0] for each in keys):
        raise _differs(path, "metainfo keys", keys)
    return {key: _common([getattr(each, key) for each in elements]) for key in keys[0]}


def _common(values: list[Any]) -> Any:
    return values[0] if all(_equal(values[0], each) for each in values[1:]) else values


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    try:
        same = first == second
    except (ValueError, RuntimeError):  # Arrays, alone or inside, have no single truth value.
        return False
    return isinstance(same, bool | np.bool_) and bool(same)


def _differs(path: Path, what: str, got: list[Any]) -> ValueError:
    return ValueError(
        f"{spell(path)} must have the same {what} in all replicas, got {', '.join(map(str, got))}"
    )
