"""Patching a library's modules as they are imported."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeAlias

Patch: TypeAlias = Callable[[ModuleType], None]


class AdapterWarning(UserWarning):
    """An adapter did not recognize a part of its library, which therefore keeps its own code."""


def require(library: str) -> None:
    """Raise if `library` is not installed, without importing it."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"mmops can't adapt {library}, which is not installed. Run `pip install {library}`.", name=library
        )


def after_import(pattern: str, patch: Patch) -> None:
    """Call `patch` once with each module whose name matches a glob: now if it is loaded, else when it is.

    A patch checks all that it relies on before it changes anything, and raises if the library is not as it
    expects. That becomes an `AdapterWarning`, so that the import goes on.
    """
    if (pattern, patch) in _WATCHER.patches:
        return
    _WATCHER.patches.append((pattern, patch))
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    for name, module in sys.modules.copy().items():
        if module is not None and fnmatchcase(name, pattern):
            _apply(patch, module)


def find_behind(
    finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """Return what an import would find if `finder` passed."""
    finders: list[object] = list(sys.meta_path)
    for later in sys.meta_path[finders.index(finder) + 1 :]:
        if hasattr(later, "find_spec") and (spec := later.find_spec(name, path, target)) is not None:
            return spec
    return None


def _apply(patch: Patch, module: ModuleType) -> None:
    try:
        patch(module)
    except Exception as error:
        library = module.__name__.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "of this version")
        warnings.warn(
            f"mmops leaves {module.__name__} as it is, since it does not recognize {library} {version}: "
            f"{error}",
            AdapterWarning,
            stacklevel=2,
        )


class _PatchingLoader:
    """Wraps a module's own loader until the module runs, and then leaves no trace."""

    def __init__(self, spec: ModuleSpec, patches: list[Patch]) -> None:
        self._spec, self._loader, self._patches = spec, spec.loader, patches

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for patch in self._patches:
            _apply(patch, module)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.patches: list[tuple[str, Patch]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        patches = [patch for pattern, patch in self.patches if fnmatchcase(name, pattern)]
        spec = find_behind(self, name, path, target) if patches else None
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, _PatchingLoader):
            spec.loader = _PatchingLoader(spec, patches)  # type: ignore[assignment]
        return spec


_WATCHER = _Watcher()
