"""A digest of everything that goes into a kernel: its code, and all the code and values that it can reach.

It reads the functions in memory. So it is right in a frozen application, and for a file that was edited after
it was imported; and comments, or code that the kernel never reaches, do not change it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np
from numba import extending

# Known by name alone. The cache has Numba's version in its key.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numba", "llvmlite", "numpy", "torch"})
# What is registered with one of these, such as `+` for vectors, is reached by no name. So whoever reaches
# into a module that uses one depends on all of that module.
_REGISTRARS = frozenset(
    id(value) for name, value in vars(extending).items() if name.startswith(("overload", "lower_", "type_"))
)


def fingerprint(*roots: object) -> str:
    return hashlib.sha256(repr(_Walk().describe(roots)).encode()).hexdigest()


@functools.cache
def unique_name(function: FunctionType) -> str:
    """Return an identifier: the function's module, its name and its fingerprint."""
    name = f"{function.__module__.rpartition('.')[2]}_{function.__qualname__.replace('<locals>', '')}"
    return f"{re.sub('[^0-9A-Za-z]+', '_', name)[:80]}_{fingerprint(function)[:16]}"


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # Holds the objects, so that no id is used twice.

    def describe(self, value: object) -> object:
        """Return plain data whose `repr` is the same in every process for the same code and values."""
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, tuple | list):
            return [*getattr(value, "_fields", ()), *map(self.describe, value)]
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, set | frozenset):
            return self.describe(sorted(value, key=repr))
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, value.tobytes()
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_argcount, self.describe(value.co_consts)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, FunctionType | type):
            is_new = _is_ours(value.__module__) and self._visit(value)
            return value.__module__, value.__qualname__, is_new and self._definition(value)
        if hasattr(value, "__wrapped__"):  # A kernel, a step, an intrinsic or a memoised function.
            return self.describe(value.__wrapped__)
        if isinstance(value, property):
            return self.describe(value.fget)
        return self.describe(type(value)), str(value).partition(" at 0x")[0]

    def _visit(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _definition(self, value: FunctionType | type) -> object:
        parts: list[object]
        if isinstance(value, type):
            members = vars(value).items()
            parts = [value.__bases__, {k: v for k, v in members if callable(v) or not k.startswith("_")}]
        else:
            code = value.__code__
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [code, value.__defaults__, closure, _named(code, value.__globals__, closure)]
        module = sys.modules.get(value.__module__)
        if module and self._visit(module) and not _REGISTRARS.isdisjoint(map(id, vars(module).values())):
            parts.append([each for name, each in vars(module).items() if _is_given(name)])
            with contextlib.suppress(OSError):  # A frozen application has no sources.
                parts.append(Path(str(module.__file__)).read_text("utf-8"))
        return self.describe(parts)


def _named(code: CodeType, scope: dict[str, object], closure: list[object]) -> list[object]:
    """Return the globals that `code` names, and what it may name in those that are modules of ours."""
    names = [name for name in dict.fromkeys(_names(code)) if _is_given(name)]
    found = [scope[name] for name in names if name in scope]
    for module in (*found, *closure):
        if isinstance(module, ModuleType) and _is_ours(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            # A package has those of its modules that happen to be imported.
            found += [each for each in members if not isinstance(each, ModuleType)]
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: str) -> bool:
    return module != __name__ and module.partition(".")[0] not in _LIBRARIES


def _is_given(name: str) -> bool:
    """Python and pytest add names of their own to a module."""
    return name.isidentifier() and not name.startswith("__")
