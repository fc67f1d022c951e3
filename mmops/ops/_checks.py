"""Argument checks that ops share. Each error names the argument, what was expected and what came."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Function
from mmops._versions import is_known

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str,
    value: Any,
    shape: Sequence[int | str],
    *,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
    beside: Tensor | None = None,
) -> None:
    """Require a dense tensor of `shape`, where a string stands for any size, on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not has_shape(value, shape):
        expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(value.shape)}")
    if value.dtype not in dtypes:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {names}, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")
    if beside is not None and value.device != beside.device:
        raise ValueError(
            f"{name} must be on device {beside.device} like the other tensors, got {value.device}"
        )


def has_shape(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    """While tracing, a size that depends on data passes here. The op checks it when the graph runs."""
    actual = tensor.shape
    if len(actual) != len(shape):
        return False
    for axis, size in enumerate(shape):
        if type(size) is not str and (differs := size != actual[axis]) is not False and is_known(differs):
            return False
    return True


def as_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return a whole number in low..high as an int."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        number = _as_scalar(value)
        if not isinstance(number, numbers.Real) or not math.isfinite(number) or number != math.floor(number):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = math.floor(number)
    if low is not None and value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if high is not None and value > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")
    return value


def as_float(name: str, value: Any, low: float | None = None, high: float | None = None) -> float:
    """Return a finite number in low..high as a float."""
    if type(value) is int:
        value = float(value)
    elif type(value) is not float:
        number = _as_scalar(value)
        if not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        value = float(number)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    if low is not None and value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if high is not None and value > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")
    return value


def as_bool(name: str, value: Any) -> bool:
    if type(value) is not bool and _as_scalar(value) not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_pair(name: str, value: Any, low: int | None = None, high: int | None = None) -> tuple[int, int]:
    """Return an int, or a sequence of two, as (height, width)."""
    if type(value) not in (int, tuple) and isinstance(value, (np.ndarray, Tensor)):
        value = value.tolist()
    if type(value) is int or not isinstance(value, (tuple, list)):
        size = as_int(name, value, low, high)
        return size, size
    if len(value) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, got {value!r}")
    return as_int(name, value[0], low, high), as_int(name, value[1], low, high)


def as_size(name: str, value: Any, low: int) -> int:
    """Like `as_int`, but a size that `torch.jit.trace` gives as a tensor stays one, and so may vary."""
    size = as_int(name, value, low)
    is_traced = torch.jit.is_tracing() and isinstance(value, Tensor) and value.dtype == torch.int64
    return value if is_traced and value.dim() == 0 else size


def as_map_size(name: str, value: Any) -> tuple[int, int]:
    """Like `as_pair`, for what may be a map's height and width."""
    pair = as_pair(name, value, 1)
    return (
        (as_size(name, value[0], 1), as_size(name, value[1], 1)) if isinstance(value, (tuple, list)) else pair
    )


def as_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `value` spells, in any letter case."""
    if type(value) is str and value in choices:
        return value
    if isinstance(value, str):
        for choice in choices:
            if value.lower() == choice.lower():
                return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def with_older_names(**names: str) -> Callable[[Function], Function]:
    """Let a function take the keywords of old configs. Each of `names` is an old one, set to today's."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renamed(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **rename_older(kwargs, **names)) if kwargs else function(*args)

        return cast(Function, renamed)

    return decorate


def rename_older(options: Mapping[str, Any], /, **names: str) -> dict[str, Any]:
    for old, new in names.items():
        if old in options and new in options:
            raise TypeError(f"{old} is an older name of {new}: expected one of them, got both")
    return {names.get(key, key): value for key, value in options.items()}


def _as_scalar(value: Any) -> Any:
    # Tuples here and above, since `torch.compile` can't trace a union of these types.
    is_scalar = isinstance(value, (np.generic, np.ndarray, Tensor)) and math.prod(value.shape) == 1
    return value.item() if is_scalar else value
