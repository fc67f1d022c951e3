"""Run by each Python that has this folder on its PYTHONPATH: installs mmops once mmcv is imported.

Nothing is imported before then. So a script can still set variables that torch reads on import, and a
process that never uses mmcv pays nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys


class _InstallWithMmcv:
    """Finds no module. It only notices the first import from inside mmcv."""

    done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if self.done or not name.startswith("mmcv."):
            return None
        self.done = True
        if importlib.util.find_spec("mmops") is None:  # Another environment's Python has inherited the path.
            return None
        from mmops.compat.mmcv import FINDER, install

        install()
        return FINDER.find_spec(name)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and Debian or a cluster may have its own."""
    # Comparing names, not paths, also skips another installation of mmops, which would call back to this one.
    ours = os.path.join("mmops", "compat", "_startup")
    others = [entry for entry in sys.path if not entry.endswith(ours)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _InstallWithMmcv())  # type: ignore[arg-type]
_run_hidden_sitecustomize()
