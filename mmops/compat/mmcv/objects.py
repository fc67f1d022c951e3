"""What stands behind each of mmcv's names."""

from __future__ import annotations

import importlib
from typing import Any

from torch import nn

import mmops
from mmops.compat.mmcv import functions

# mmcv's autograd Functions, less the suffix, and the function that takes the same arguments as their `apply`.
_FUNCTIONS = {
    "ActiveRotatedFilter": "active_rotated_filter",
    "AssignScoreWithK": "assign_score_withk",
    "BallQuery": "ball_query",
    "BezierAlign": "bezier_align",
    "BorderAlign": "border_align",
    "CARAFE": "carafe",
    "CARAFENaive": "carafe_naive",
    "ChamferDistance": "chamfer_distance",
    "Correlation": "correlate",
    "DeformConv2d": "deform_conv2d",
    "DeformRoIPool": "deform_roi_pool",
    "FurthestPointSampling": "furthest_point_sample",
    "FurthestPointSamplingWithDist": "furthest_point_sample_with_dist",
    "FusedBiasLeakyReLU": "fused_bias_leakyrelu",
    "FusedBiasLeakyReLUFunctionBackward": "leaky_relu_gradients",
    "GatherPoints": "gather_points",
    "GroupingOperation": "grouping_operation",
    "KNN": "knn",
    "MaskedConv2d": "masked_conv2d",
    "ModulatedDeformConv2d": "modulated_deform_conv2d",
    "PSAMask": "psa_mask",
    "PrRoIPool": "prroi_pool",
    "RiRoIAlignRotated": "riroi_align_rotated",
    "RoIAlign": "roi_align",
    "RoIAlignRotated": "roi_align_rotated",
    "RoIAwarePool3d": "roiaware_pool3d",
    "RoIPointPool3d": "roipoint_pool3d",
    "RoIPool": "roi_pool",
    "RotatedFeatureAlign": "rotated_feature_align",
    "SigmoidFocalLoss": "sigmoid_focal_loss",
    "SoftmaxFocalLoss": "softmax_focal_loss",
    "SortVertices": "sort_vertices",
    "SparseConv": "indice_conv",
    "SparseInverseConv": "indice_inverse_conv",
    "SparseMaxPool": "indice_maxpool",
    "SubMConv": "indice_subm_conv",
    "SyncBatchNorm": "sync_batch_norm",
    "TINShift": "tin_shift",
    "ThreeInterpolate": "three_interpolate",
    "ThreeNN": "three_nn",
    "_DynamicScatter": "dynamic_scatter",
    "_Voxelization": "voxelization",
}


def get_compiler_version() -> str:
    return f"none (mmops {mmops.__version__})"


def get_compiling_cuda_version() -> str:
    return "not available"


_ONLY_HERE = {
    "get_compiler_version": get_compiler_version,
    "get_compiling_cuda_version": get_compiling_cuda_version,
    **{name: getattr(functions, name) for name in functions.__all__},
}


def resolve(module: str, name: str) -> Any:
    """Return what `from module import name` gives."""
    if module.startswith("mmcv.parallel"):
        return getattr(importlib.import_module("mmops.parallel"), name.removeprefix("MM"))
    if name in _ONLY_HERE:
        return _ONLY_HERE[name]
    if module == "mmcv.ops.deprecated_wrappers":  # They gave an old torch's layers empty batches.
        return getattr(nn, name)
    if name in mmops.ops.__all__:
        return getattr(mmops.ops, name)
    submodule = importlib.import_module(module.replace("mmcv", "mmops", 1))
    if name in submodule.__all__:
        return getattr(submodule, name)
    function = resolve(module, _FUNCTIONS[name.removesuffix("Function")])
    return type(name, (), {"apply": staticmethod(function), "__module__": module})
