"""How new Python processes come to have the same adapters."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

_STARTUP = str(Path(__file__).with_name("_startup"))


def _python_path() -> str:
    """Return this process's PYTHONPATH, led by the folder of our `sitecustomize`."""
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != _STARTUP] if inherited else []
    return os.pathsep.join([_STARTUP, *others])


def switched_on() -> list[str]:
    """Return the adapters that this process has inherited or installed."""
    return [name for name in os.environ.get("MMOPS_ADAPTERS", "").split(",") if name]


def variables(adapters: Iterable[str]) -> dict[str, str]:
    """Return the environment variables that give a new process `adapters`, and those of this one."""
    names = dict.fromkeys([*switched_on(), *adapters])
    return {"PYTHONPATH": _python_path(), "MMOPS_ADAPTERS": ",".join(names)}
