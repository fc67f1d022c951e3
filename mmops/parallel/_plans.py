"""Walking a batch to slice its tensors, and planning the containers of each replica."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.layout import LayoutTensor
from mmops.parallel._containers import (
    BATCH,
    DATA_CONTAINER,
    DICT,
    ELEMENT,
    LIST,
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
from mmops.parallel._data_container import DataContainer

# How to make a replica's part of an object. It is one of:
#   (None, object, None)            the object itself
#   (kind, container, {key: plan})  a copy of the container with those items replaced
#   [plan, ...]                     a plan for each replica
#   a number                        an index into the replica's `outbox`, once that is copied
Plan = Any
# For an object in a data element that moves itself, such as MMDetection's boxes: (_MOVES, object, None).
_MOVES = object()


def chunk_sizes(rows: int, chunks: int) -> list[int]:
    size = max(-(-rows // chunks), 1)
    return [min(size, rows - start) for start in range(0, rows, size)]


def _bounds(sizes: list[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


class Planner:
    """One walk. Where a method takes `replica`, None splits the object, and a number sends it there whole."""

    def __init__(self, devices: int, dim: int, preset: list[int]) -> None:
        self.devices, self.dim, self.preset = devices, dim, preset
        self._sliced: list[Sequence[Tensor]] = []
        self._whole: list[list[Tensor]] = [[] for _ in range(devices)]
        self.collated: list[int] | None = None
        self._first_with_count: dict[int, Path] = {}
        self._sizes: dict[int, list[int]] = {}
        self._open: set[int] = set()

    def replicas_needed(self) -> int:
        if len(self._first_with_count) > 1:
            (expected, first), (got, second), *_ = self._first_with_count.items()
            raise ValueError(
                f"{spell(second)} must split into as many chunks as {spell(first)}, "
                f"which has {expected} over {self.devices} devices, got {got}"
            )
        return next(iter(self._first_with_count), self.devices)

    def outbox(self, replica: int) -> list[Tensor]:
        """Return a replica's tensors: slices are counted from the start, and whole tensors from the end."""
        return [slices[replica] for slices in self._sliced] + self._whole[replica][::-1]

    def plan(self, value: Any, path: Path, replica: int | None) -> Plan:
        kind = kind_of(type(value))
        if kind is None:
            return None, value, None
        if kind is TENSOR:
            return self._tensor(value, path, replica, self.dim)
        return self._container(kind, value, path, replica)

    def _tensor(self, tensor: Tensor, path: Path, replica: int | None, dim: int) -> Plan:
        if replica is None:
            self._sliced.append(self._slices(tensor, path, dim))
            return len(self._sliced) - 1
        self._whole[replica].append(tensor)
        return -len(self._whole[replica])

    def _slices(self, tensor: Tensor, path: Path, dim: int) -> Sequence[Tensor]:
        shape = tensor.shape
        try:
            rows = shape[dim] if shape else 0
        except IndexError:
            raise ValueError(
                f"{spell(path)} must have a dim {dim} to split, got shape {tuple(shape)}"
            ) from None
        if self.devices == 1 or not rows:
            return [tensor] * self.devices
        if tensor.layout is not torch.strided:
            raise TypeError(f"{spell(path)} must be a dense tensor to be split, got {tensor.layout}")
        sizes = self._sizes.get(rows) or self._share_out(rows, path)
        if tensor.requires_grad:  # Autograd forbids changing in place one of several views made at once.
            return [tensor.narrow(dim, start, end - start) for start, end in _bounds(sizes)]
        return tensor.split_with_sizes(sizes, dim)  # It is quicker than `chunk`.

    def _share_out(self, rows: int, path: Path) -> list[int]:
        """Decide how many of so many rows each replica gets."""
        follows = self.preset and rows == sum(self.preset)
        sizes = self._sizes[rows] = self.preset if follows else chunk_sizes(rows, self.devices)
        self._first_with_count.setdefault(len(sizes), path)
        return sizes

    def _container(self, kind: Kind, container: Any, path: Path, replica: int | None) -> Plan:
        identity = id(container)
        if identity in self._open:
            raise holds_itself(path)
        self._open.add(identity)
        if kind is DATA_CONTAINER:
            plan = self._data_container(container, path, replica)
        elif replica is None and kind is not DICT and _holds_samples(kind, container):
            plan = self._samples(container, path)
        else:
            changes, dim = {}, batch_axis(container, self.dim) if kind is TAGGED else self.dim
            for key, item in kind.items(container):
                item_kind = TENSOR if type(item) is Tensor else kind_of(type(item))
                if item_kind is TENSOR:
                    changes[key] = self._tensor(item, (path, kind, key), replica, dim)
                elif item_kind is not None:
                    changes[key] = self._container(item_kind, item, (path, kind, key), replica)
                elif kind is ELEMENT and hasattr(item, "to"):
                    changes[key] = _MOVES, item, None
            plan = (kind, container, changes) if changes or kind is not TUPLE else (None, container, None)
        self._open.remove(identity)
        return plan

    def _samples(self, samples: Any, path: Path) -> Plan:
        """Deal out what can be sliced like a list. Each sample stays whole."""
        count = len(samples)
        sizes = self._share_out(count, path) if count else [0] * self.devices
        chunks = [_slice(samples, start, end) for start, end in _bounds(sizes)]
        return [self.plan(chunk, path, replica) for replica, chunk in enumerate(chunks)]

    def _data_container(self, container: DataContainer, path: Path, replica: int | None) -> Plan:
        data = container.data
        if replica is not None or not isinstance(data, list | tuple) or not data:  # It was not collated.
            if not container.cpu_only:
                return self.plan(data, path, replica)
            if replica is None and isinstance(data, Tensor):
                return [(None, each, None) for each in self._slices(data, path, self.dim)]
            return None, data, None
        if len(data) > self.devices:
            raise ValueError(
                f"{spell(path)} must have at most one chunk for each of the {self.devices} devices, got a "
                f"DataContainer with {len(data)}: collate with a larger samples_per_gpu"
            )
        self._first_with_count.setdefault(len(data), path)
        if self.collated is None and all(sizes := [_rows(chunk) for chunk in data]):
            self.collated = sizes
        if container.cpu_only:
            return [(None, chunk, None) for chunk in data]
        return [self.plan(chunk, (path, LIST, at), at) for at, chunk in enumerate(data)]


def _holds_samples(kind: Kind, container: Any) -> bool:
    return is_sample_list(container) if kind in SEQUENCES else kind is BATCH or is_instances(kind, container)


def _slice(samples: Any, start: int, end: int) -> Any:
    kind: Any = kind_of(type(samples))
    if kind is ELEMENT and end - start == len(samples):
        return kind.replace(samples, {})  # Its own slicing refuses when it has no instances.
    return type(samples)(list(samples)[start:end]) if kind in SEQUENCES else samples[start:end]


def _rows(chunk: Any) -> int:
    """Count the samples in a chunk that `collate` made; 0 for anything else."""
    if isinstance(chunk, Tensor | LayoutTensor):
        return chunk.shape[0] if chunk.shape else 0
    return len(chunk) if isinstance(chunk, list | tuple) else 0


def build(plan: Plan, replica: int, copies: list[Tensor], device: torch.device) -> Any:
    if type(plan) is int:
        return copies[plan]
    if type(plan) is list:
        return build(plan[replica], replica, copies, device)
    kind, value, plans = plan
    if plans is None:
        return value if kind is None else value.to(device)
    changes = {}
    for key, each in plans.items():
        changes[key] = copies[each] if type(each) is int else build(each, replica, copies, device)
    return kind.replace(value, changes)
