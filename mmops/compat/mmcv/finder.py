"""Makes mmcv's modules in memory, when they are imported."""

from __future__ import annotations

import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mmops.compat.mmcv import extension
from mmops.compat.mmcv.names import EXPORTED, SUBMODULES
from mmops.compat.mmcv.objects import missing, resolve

# mmengine takes this module's presence to mean that the ops exist. Without it, it ignores dcn_offset_lr_mult.
_EXTENSION = "mmcv._ext"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname in EXPORTED or fullname in SUBMODULES or fullname == _EXTENSION:
            return ModuleSpec(fullname, self, origin="mmops", is_package=fullname in EXPORTED)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == _EXTENSION:
            served = {member: getattr(extension, member) for member in extension.__all__}
            vars(module).update(served, __getattr__=_missing_function)
            return
        if name in SUBMODULES:
            objects = {member: resolve(name, member) for member in SUBMODULES[name]}
        else:
            # Python binds a submodule to its package on its first import. With all of them imported now, the
            # function `nms` takes that name for good.
            children = [importlib.import_module(child) for child in SUBMODULES if child.startswith(name)]
            everything = {key: value for child in children for key, value in vars(child).items()}
            objects = {member: everything[member] for member in EXPORTED[name]}
        vars(module).update(objects, __all__=list(objects))


FINDER = _Finder()


def is_served(module: ModuleType) -> bool:
    return getattr(module, "__loader__", None) is FINDER


def _missing_function(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {_EXTENSION!r} has no attribute {name!r}")
    return missing(_EXTENSION, name)
