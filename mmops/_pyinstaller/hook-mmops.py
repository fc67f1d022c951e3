"""Bundle what mmops imports by name: kernels, samples, and the backends of other packages."""

from PyInstaller.utils.hooks import collect_entry_point, collect_submodules

from mmops._core.registry import ENTRY_POINT_GROUP

_FOR_PYTEST = ("mmops.testing.pytest_plugin", "mmops.testing.suite")

datas, _plugin_modules = collect_entry_point(ENTRY_POINT_GROUP)
_plugins = {module.partition(".")[0] for module in _plugin_modules}
hiddenimports = [
    module
    for package in ("mmops.backends", "mmops.compat", "mmops.testing", *_plugins)
    for module in collect_submodules(package)
    if module not in _FOR_PYTEST
]
# Triton compiles a kernel from its source file, and the cache of CPU kernels hashes theirs.
module_collection_mode = dict.fromkeys(("mmops", *_plugins), "py")
