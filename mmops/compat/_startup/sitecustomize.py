"""Run by each Python that has this folder on its PYTHONPATH: installs each adapter once its library is used.

Nothing is imported before then. So a script can still set variables that torch reads on import, and a
process that never uses the library pays nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys

# How the names of the modules that wake an adapter begin. A package's own name would not do: code that only
# asks whether it is installed looks that up too.
_WAKES = {
    "mmcv": ("mmcv.",),
    "transformers": ("transformers.models.",),
    "extensions": ("MultiScaleDeformableAttention", "groundingdino.", "DCNv3", "DCNv4"),
    "torchvision": ("torchvision.",),
}


class _InstallWithLibrary:
    """Finds no module of its own. It only notices the first import that concerns an adapter."""

    def __init__(self) -> None:
        names = os.environ.get("MMOPS_ADAPTERS", "mmcv").split(",")
        self.waiting = {name: _WAKES[name] for name in names if name in _WAKES}

    def find_spec(self, name: str, path: list[str] | None = None, target: None = None) -> object:
        adapter = next((each for each, starts in self.waiting.items() if name.startswith(starts)), None)
        if adapter is None:
            return None
        self.waiting = {each: starts for each, starts in self.waiting.items() if each != adapter}
        if importlib.util.find_spec("mmops") is None:  # Another environment's Python has inherited the path.
            return None
        importlib.import_module(f"mmops.compat.{adapter}").install()
        # The import under way is already past the finders that the adapter has put first.
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
        return next(filter(None, specs), None)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and Debian or a cluster may have its own."""
    # Comparing names, not paths, also skips another installation of mmops, which would call back to this one.
    ours = os.path.join("mmops", "compat", "_startup")
    others = [entry for entry in sys.path if not entry.endswith(ours)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _InstallWithLibrary())  # type: ignore[arg-type]
_run_hidden_sitecustomize()
