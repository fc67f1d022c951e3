"""Stands in for mmcv's compiled ops, so that code written for mmcv runs unchanged beside mmcv-lite."""

from __future__ import annotations

import importlib.util
import sys

import mmops.ops
from mmops.compat.mmcv.finder import FINDER, is_served
from mmops.ops import sparse_conv
from mmops.ops._conv_block import CONFIG_NAMES


def install() -> None:
    """Serve `mmcv.ops`, its submodules and `mmcv.parallel` from mmops, and register the layers with mmengine.

    Call it before anything imports `mmcv.ops`; a second call does no harm.

    Raises:
        ModuleNotFoundError: Neither mmcv-lite nor mmcv is installed.
        RuntimeError: mmcv's own ops have been imported already.
    """
    if importlib.util.find_spec("mmcv") is None:
        raise ModuleNotFoundError(
            "mmops serves mmcv.ops inside the package mmcv, which is not installed. Run "
            '`pip install mmcv-lite`, or for MMDetection too, `pip install ".[mmdet]"` in a clone of mmops.',
            name="mmcv",
        )
    for name in ("mmcv.ops", "mmcv._ext", "mmcv.parallel"):
        module = sys.modules.get(name)
        if module is not None and not is_served(module):
            raise RuntimeError(
                f"{name} is already imported, from {getattr(module, '__file__', None) or 'elsewhere'}, and "
                "the code that imported it would keep mmcv's ops. Call mmops.compat.install() before you "
                "import mmdet or mmcv.ops, or start the script with `mmops run`. To go on with the compiled "
                "mmcv, remove the call."
            )
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
    _register_layers()


def _register_layers() -> None:
    from mmengine.registry import MODELS

    layers = {name: getattr(mmops.ops, class_name) for name, class_name in CONFIG_NAMES.items()}
    layers |= {
        name: getattr(sparse_conv, name) for name in sparse_conv.__all__ if name.endswith(("2d", "3d", "4d"))
    }
    for name, layer in layers.items():
        if name not in MODELS.module_dict:  # A project's own layer of that name stays.
            MODELS.register_module(name, module=layer)
