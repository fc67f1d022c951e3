"""Torch's shared libraries."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from pathlib import Path

import torch


def torch_library(name: str) -> ctypes.CDLL | None:
    """Open a library that torch has loaded. Outside Windows, it answers for those that it links to, too."""
    file = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so").format(name)
    for path in (str(Path(torch.__file__).with_name("lib") / file), file):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None
