"""The private modules that earlier releases had, under which their pickles name classes and functions."""

import importlib
import sys

_MOVED = {
    "mmops._core.arguments": "mmops._core.op",
    "mmops._core.backend": "mmops._core.registry",
    "mmops._core.convert": "mmops.layout._convert",
    "mmops._core.dispatch": "mmops._core.select",
    "mmops._core.tensor_op": "mmops._core.torch_op",
}

sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})
