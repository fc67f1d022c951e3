"""Makes mmcv's modules in memory, when they are imported."""

from __future__ import annotations

import importlib
import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from mmops.compat.mmcv import extension, helpers
from mmops.compat.mmcv.names import EXPORTED, SUBMODULES
from mmops.compat.mmcv.objects import resolve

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
            vars(module).update(extension.FUNCTIONS, __getattr__=_missing_function)
        elif name in SUBMODULES:
            objects = {member: resolve(name, member) for member in SUBMODULES[name]}
            vars(module).update(objects)
            if name.startswith("mmcv.ops."):
                vars(module)["__getattr__"] = helpers.on_first_use(module, objects)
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
    """A copy of mmcv's wrappers asks for every kernel as it is imported, also those that it never calls."""
    if name.startswith("_"):
        raise AttributeError(f"module {_EXTENSION!r} has no attribute {name!r}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"mmops does not have {_EXTENSION}.{name}. Call the op in mmcv.ops, all of which it has; "
            "docs/migration.md lists the kernels that can be called directly."
        )

    return refuse
