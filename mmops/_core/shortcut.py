"""Going round `torch.library` where it would add nothing but time, which is more than a small call takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops._core import torch_private

_PLAIN = (Tensor, torch.nn.Parameter)
# By an option's type in the schema, what reaches a kernel unchanged. A tuple arrives as a list.
_AS_IT_IS = {"int": (int,), "float": (float,), "bool": (bool,), "str": (str,), "int[]": (list, tuple)}


class Shortcut:
    """For one op. It serves eager calls on plain host tensors that want no gradient."""

    def __init__(self, optional: list[bool], options: str) -> None:
        self._count = len(optional)
        self._types = [
            *[(*_PLAIN, type(None)) if each else _PLAIN for each in optional],
            *[_AS_IT_IS.get(each.split()[0], ()) for each in options.split(",") if each],
        ]
        self._tuples: dict[tuple[type, ...], list[int] | None] = {}

    def arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return what `torch.library` would pass on, or None if the call must go through it."""
        types = tuple(map(type, args))
        if types not in self._tuples:
            self._tuples[types] = self._find_tuples(types)
        tuples = self._tuples[types]
        if tuples is None or torch_private.are_ops_intercepted():
            return None
        records = torch.is_grad_enabled()
        for tensor in args[: self._count]:
            if tensor is not None and (
                not tensor.is_cpu
                or (records and tensor.requires_grad)
                or torch_private.has_pending_work(tensor)
            ):
                return None
        passed = list(args)
        for at in tuples:
            passed[at] = list(args[at])
        return tuple(passed)

    def _find_tuples(self, types: tuple[type, ...]) -> list[int] | None:
        if len(types) != len(self._types) or not all(map(tuple.__contains__, self._types, types)):
            return None
        return [at for at, each in enumerate(types) if each is tuple]
