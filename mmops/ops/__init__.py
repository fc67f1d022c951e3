"""The operators, under mmcv's names."""

import importlib
import pkgutil

__all__: list[str] = []
_modules = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
]
for _module in _modules:
    __all__ += _module.__all__
    globals().update({name: getattr(_module, name) for name in _module.__all__})
