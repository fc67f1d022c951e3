"""How new Python processes come to serve mmcv's ops too."""

from __future__ import annotations

import os
from pathlib import Path

_STARTUP = str(Path(__file__).with_name("_startup"))


def python_path() -> str:
    """Return this process's PYTHONPATH, led by the folder of our `sitecustomize`."""
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != _STARTUP] if inherited else []
    return os.pathsep.join([_STARTUP, *others])
