"""Stands in for other packages' ops, so that code written for them runs on mmops unchanged."""

from __future__ import annotations

import importlib
import os

from mmops.compat import _adapters, _inherit
from mmops.compat._hooks import AdapterWarning

__all__ = ["AdapterWarning", "install"]


def install(*names: str) -> None:
    """Switch adapters on, in this process and in the Python processes that it starts.

    No file changes, and a second call does no harm. An adapter that does not recognize its library gives an
    `AdapterWarning`, and leaves the library as it was.

    Args:
        *names: Any of `"mmcv"`, `"transformers"`, `"torchvision"` and `"extensions"`, in any letter case.
            With none, `"mmcv"`, which must come before anything imports `mmcv.ops`.

    Raises:
        ValueError: No adapter has such a name.
        ModuleNotFoundError: An adapter's library is not installed.
        RuntimeError: mmcv's own ops have been imported already.
    """
    for name in _adapters.choose(names):
        importlib.import_module(f"{__name__}.{name}").install()
        os.environ.update(_inherit.variables([name]))
