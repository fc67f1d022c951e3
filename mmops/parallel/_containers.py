"""The containers that are walked: how to list each one's items, and how to copy it with some replaced."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import Tensor, nn

from mmops._core.op import Function
from mmops.layout._containers import Batch, LayoutTensor, data_of, with_data
from mmops.parallel._data_container import DataContainer

# The name of the argument; or the path of a container, its kind, and a key in it. Spelt only for an error.
Path = str | tuple[Any, "Kind", Any]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Kind:
    items: Callable[[Any], Iterable[tuple[Any, Any]]]
    replace: Callable[[Any, dict[Any, Any]], Any]
    label: str = "[{!r}]"


def spell(path: Path) -> str:
    """Return a path as Python would index it: `kwargs['input']['data']`."""
    return path if isinstance(path, str) else spell(path[0]) + path[1].label.format(path[2])


def holds_itself(path: Path) -> ValueError:
    return ValueError(f"{spell(path)} is a container that holds itself")


def _replace_items(container: Any, changes: dict[Any, Any]) -> Any:
    try:
        clone = copy.copy(container)
        for key, value in changes.items():
            clone[key] = value
    except (TypeError, NotImplementedError, KeyError):  # It is read-only, or looks attributes up as keys.
        is_dict = isinstance(container, dict)
        return type(container)({**container, **changes} if is_dict else _replace_in_list(container, changes))
    if getattr(container, "__dict__", None) is container:  # The usual way to make keys attributes.
        clone.__dict__ = clone
    return clone


def _replace_in_list(container: Any, changes: dict[int, Any]) -> list[Any]:
    clone = list(container)
    for at, value in changes.items():
        clone[at] = value
    return clone


def _replace_in_tuple(container: Any, changes: dict[int, Any]) -> Any:
    items, cls = _replace_in_list(container, changes), type(container)
    if cls is tuple:
        return tuple(items)
    if not hasattr(container, "__dict__"):
        return cls._make(items) if hasattr(cls, "_make") else cls(items)
    clone = tuple.__new__(cls, items)  # A subclass's own constructor may take anything.
    vars(clone).update(vars(container))
    return clone


def _replace_fields(container: Any, changes: dict[str, Any]) -> Any:
    clone = copy.copy(container)
    for name, value in changes.items():
        object.__setattr__(clone, name, value)  # A frozen dataclass refuses `setattr`.
    return clone


def _replace_in_element(element: Any, changes: dict[str, Any]) -> Any:
    """Copy it shallowly, where its own `new` would copy the metainfo deeply."""
    clone = copy.copy(element)
    # It keeps the names of its fields in sets.
    vars(clone).update({name: set(value) for name, value in vars(element).items() if type(value) is set})
    for name, value in changes.items():
        object.__setattr__(clone, name, value)  # `InstanceData` would refuse a field of another length.
    return clone


def _fields(container: Any) -> Iterable[tuple[str, Any]]:
    names = (field.name for field in dataclasses.fields(container))
    return [(name, getattr(container, name)) for name in names if hasattr(container, name)]


def _batch_tensors(batch: Batch) -> list[Tensor]:
    return [data_of(sample) for sample in batch]


def _by_type(function: Function) -> Function:
    """Cache the answer for each type. The walkers ask once for every item."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


def _leaf() -> Kind:
    return Kind(lambda _: (), lambda leaf, _: leaf)


TENSOR, DATA_CONTAINER = _leaf(), _leaf()
DICT = Kind(dict.items, dict.__or__)
MAPPING = Kind(lambda mapping: mapping.items(), _replace_items)
LIST = Kind(enumerate, _replace_in_list)
SEQUENCE = Kind(enumerate, _replace_items)
TUPLE = Kind(enumerate, _replace_in_tuple)
DATACLASS = Kind(_fields, _replace_fields, ".{}")
ELEMENT = Kind(lambda element: element.items(), _replace_in_element, ".{}")
TAGGED = Kind(
    lambda value: [("data", value.data)],
    lambda value, changes: with_data(value, changes.get("data", value.data)),
    ".{}",
)
BATCH = Kind(
    lambda batch: enumerate(_batch_tensors(batch)),
    lambda batch, changes: Batch(_replace_in_list(_batch_tensors(batch), changes), batch.layout),
)
SEQUENCES = (LIST, TUPLE, SEQUENCE)


@_by_type
def kind_of(cls: type) -> Kind | None:
    """Return how objects of a type are walked; None if they are passed on as they are."""
    if cls is dict or cls is list:
        return DICT if cls is dict else LIST
    bases: list[tuple[Any, Kind | None]] = [
        (Tensor, TENSOR),
        (DataContainer, DATA_CONTAINER),
        (LayoutTensor, TAGGED),
        (Batch, BATCH),
        (dict | UserDict, MAPPING),
        (list | UserList | deque, SEQUENCE),
        (tuple, TUPLE),
        (nn.Module, None),
    ]
    for base, kind in bases:
        if issubclass(cls, base):
            return kind
    if is_from_mmengine(cls, "BaseDataElement"):
        return ELEMENT
    return DATACLASS if dataclasses.is_dataclass(cls) else None


@_by_type
def is_from_mmengine(cls: type, name: str) -> bool:
    """Tell whether `cls` derives from mmengine's class of that name, without importing mmengine."""
    return any(base.__name__ == name and base.__module__.startswith("mmengine.") for base in cls.__mro__)


def batch_axis(value: LayoutTensor, dim: int) -> int:
    """Return the axis that is named N, or else `dim`."""
    axis = value.layout.find("N")
    return dim if axis < 0 else axis


def is_instances(kind: Kind, value: Any) -> bool:
    """Tell whether every field of a data element has a row for each instance."""
    return kind is ELEMENT and is_from_mmengine(type(value), "InstanceData")


def is_sample_list(sequence: Any) -> bool:
    """Tell whether a sequence is a batch as mmengine has them: one data element for each sample."""
    if not sequence or kind_of(type(sequence[0])) is not ELEMENT or hasattr(sequence, "_fields"):
        return False
    return all(kind_of(type(each)) is ELEMENT for each in sequence)
