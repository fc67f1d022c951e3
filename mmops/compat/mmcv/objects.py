"""What stands behind each of mmcv's names."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any, NoReturn

from torch import nn

import mmops

# mmcv's autograd Functions, less the suffix, and the function that takes the same arguments as their `apply`.
_FUNCTIONS = {
    "ActiveRotatedFilter": "active_rotated_filter",
    "CARAFE": "carafe",
    "CARAFENaive": "carafe_naive",
    "DeformConv2d": "deform_conv2d",
    "DeformRoIPool": "deform_roi_pool",
    "MaskedConv2d": "masked_conv2d",
    "ModulatedDeformConv2d": "modulated_deform_conv2d",
    "RoIAlign": "roi_align",
    "RoIAlignRotated": "roi_align_rotated",
    "RoIAwarePool3d": "roiaware_pool3d",
    "RoIPointPool3d": "roipoint_pool3d",
    "RoIPool": "roi_pool",
    "SigmoidFocalLoss": "sigmoid_focal_loss",
    "SoftmaxFocalLoss": "softmax_focal_loss",
    "SparseConv": "indice_conv",
    "SparseInverseConv": "indice_inverse_conv",
    "SparseMaxPool": "indice_maxpool",
    "SubMConv": "indice_subm_conv",
    "TINShift": "tin_shift",
}


def get_compiler_version() -> str:
    return f"none (mmops {mmops.__version__})"


def get_compiling_cuda_version() -> str:
    return "not available"


def resolve(module: str, name: str) -> Any:
    """Return what `from module import name` gives."""
    if module.startswith("mmcv.parallel"):
        return getattr(importlib.import_module("mmops.parallel"), name.removeprefix("MM"))
    if module == "mmcv.ops.info":
        return globals()[name]
    if module == "mmcv.ops.deprecated_wrappers":  # They gave an old torch's layers empty batches.
        return getattr(nn, name)
    if name in mmops.ops.__all__:
        return getattr(mmops.ops, name)
    own = module.replace("mmcv", "mmops", 1)
    submodule = (
        importlib.import_module(own) if module.count(".") == 2 and importlib.util.find_spec(own) else None
    )
    if name in getattr(submodule, "__all__", ()):
        return getattr(submodule, name)
    function = _FUNCTIONS.get(name.removesuffix("Function"))
    if function is not None:
        return type(name, (), {"apply": staticmethod(resolve(module, function)), "__module__": module})
    return missing(module, name)


def is_missing(module: str, name: str) -> bool:
    return "_is_stand_in" in vars(resolve(module, name))


def missing(module: str, name: str) -> Any:
    """Return a stand-in that can be subclassed and given to `isinstance`, and raises when called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"mmops does not have {module}.{name}. The table of ops in its migration guide, "
            "docs/migration.md, lists what it has; the rest needs a compiled mmcv."
        )

    if name[0].isupper():
        return type(name, (nn.Module,), {"__init__": refuse, "__module__": module, "_is_stand_in": True})
    refuse.__name__, refuse.__qualname__, refuse.__module__ = name, name, module
    vars(refuse)["_is_stand_in"] = True
    return refuse
