"""The names that mmcv has, by submodule."""

from __future__ import annotations

# What `mmcv.ops` exports, in mmcv 2.1.
_OPS = {
    "active_rotated_filter": "active_rotated_filter",
    "assign_score_withk": "assign_score_withk",
    "ball_query": "ball_query",
    "bbox": "bbox_overlaps",
    "bezier_align": "BezierAlign bezier_align",
    "bias_act": "bias_act",
    "border_align": "BorderAlign border_align",
    "box_iou_quadri": "box_iou_quadri",
    "box_iou_rotated": "box_iou_rotated",
    "carafe": "CARAFE CARAFENaive CARAFEPack carafe carafe_naive",
    "cc_attention": "CrissCrossAttention",
    "chamfer_distance": "chamfer_distance",
    "contour_expand": "contour_expand",
    "conv2d_gradfix": "conv2d conv_transpose2d",
    "convex_iou": "convex_giou convex_iou",
    "corner_pool": "CornerPool",
    "correlation": "Correlation",
    "deform_conv": "DeformConv2d DeformConv2dPack deform_conv2d",
    "deform_roi_pool": "DeformRoIPool DeformRoIPoolPack ModulatedDeformRoIPoolPack deform_roi_pool",
    "deprecated_wrappers": "Conv2d ConvTranspose2d Linear MaxPool2d",
    "diff_iou_rotated": "diff_iou_rotated_2d diff_iou_rotated_3d",
    "filtered_lrelu": "filtered_lrelu",
    "focal_loss": "SigmoidFocalLoss SoftmaxFocalLoss sigmoid_focal_loss softmax_focal_loss",
    "furthest_point_sample": "furthest_point_sample furthest_point_sample_with_dist",
    "fused_bias_leakyrelu": "FusedBiasLeakyReLU fused_bias_leakyrelu",
    "gather_points": "gather_points",
    "group_points": "GroupAll QueryAndGroup grouping_operation",
    "info": "get_compiler_version get_compiling_cuda_version",
    "iou3d": "boxes_iou3d boxes_iou_bev boxes_overlap_bev nms3d nms3d_normal nms_bev nms_normal_bev",
    "knn": "knn",
    "masked_conv": "MaskedConv2d masked_conv2d",
    "min_area_polygons": "min_area_polygons",
    "modulated_deform_conv": "ModulatedDeformConv2d ModulatedDeformConv2dPack modulated_deform_conv2d",
    "multi_scale_deform_attn": "MultiScaleDeformableAttention",
    "nms": "batched_nms nms nms_match nms_quadri nms_rotated soft_nms",
    "pixel_group": "pixel_group",
    "point_sample": "SimpleRoIAlign point_sample rel_roi_point_to_rel_img_point",
    "points_in_boxes": "points_in_boxes_all points_in_boxes_cpu points_in_boxes_part",
    "points_in_polygons": "points_in_polygons",
    "points_sampler": "PointsSampler",
    "prroi_pool": "PrRoIPool prroi_pool",
    "psa_mask": "PSAMask",
    "riroi_align_rotated": "RiRoIAlignRotated riroi_align_rotated",
    "roi_align": "RoIAlign roi_align",
    "roi_align_rotated": "RoIAlignRotated roi_align_rotated",
    "roi_pool": "RoIPool roi_pool",
    "roiaware_pool3d": "RoIAwarePool3d",
    "roipoint_pool3d": "RoIPointPool3d",
    "rotated_feature_align": "rotated_feature_align",
    "saconv": "SAConv2d",
    "scatter_points": "DynamicScatter dynamic_scatter",
    "sparse_conv": (
        "SparseConv2d SparseConv3d SparseConvTranspose2d SparseConvTranspose3d SparseInverseConv2d "
        "SparseInverseConv3d SubMConv2d SubMConv3d"
    ),
    "sparse_modules": "SparseModule SparseSequential",
    "sparse_pool": "SparseMaxPool2d SparseMaxPool3d",
    "sparse_structure": "SparseConvTensor scatter_nd",
    "sync_bn": "SyncBatchNorm",
    "three_interpolate": "three_interpolate",
    "three_nn": "three_nn",
    "tin_shift": "TINShift tin_shift",
    "upfirdn2d": "filter2d upfirdn2d upsample2d",
    "voxelize": "Voxelization voxelization",
}
# What is imported from the submodule alone.
_SUBMODULE_ONLY = {
    "active_rotated_filter": "ActiveRotatedFilterFunction",
    "assign_score_withk": "AssignScoreWithK",
    "ball_query": "BallQuery",
    "bezier_align": "BezierAlignFunction",
    "border_align": "BorderAlignFunction",
    "carafe": "CARAFEFunction CARAFENaiveFunction",
    "chamfer_distance": "ChamferDistanceFunction",
    "conv2d_gradfix": "no_weight_gradients",
    "correlation": "CorrelationFunction",
    "deform_conv": "DeformConv2dFunction",
    "deform_roi_pool": "DeformRoIPoolFunction",
    "diff_iou_rotated": "SortVertices box2corners oriented_box_intersection_2d",
    "focal_loss": "SigmoidFocalLossFunction SoftmaxFocalLossFunction",
    "furthest_point_sample": "FurthestPointSampling FurthestPointSamplingWithDist",
    "fused_bias_leakyrelu": "FusedBiasLeakyReLUFunction FusedBiasLeakyReLUFunctionBackward",
    "gather_points": "GatherPoints",
    "group_points": "GroupingOperation",
    "knn": "KNN",
    "masked_conv": "MaskedConv2dFunction",
    "merge_cells": "BaseMergeCell ConcatCell GlobalPoolingCell SumCell",
    "modulated_deform_conv": "ModulatedDeformConv2dFunction",
    "multi_scale_deform_attn": "MultiScaleDeformableAttnFunction multi_scale_deformable_attn_pytorch",
    "point_sample": (
        "abs_img_point_to_rel_img_point bilinear_grid_sample denormalize generate_grid normalize "
        "rel_roi_point_to_abs_img_point"
    ),
    "prroi_pool": "PrRoIPoolFunction",
    "psa_mask": "PSAMaskFunction psa_mask",
    "riroi_align_rotated": "RiRoIAlignRotatedFunction",
    "roi_align": "RoIAlignFunction",
    "roi_align_rotated": "RoIAlignRotatedFunction",
    "roi_pool": "RoIPoolFunction",
    "roiaware_pool3d": "RoIAwarePool3dFunction",
    "roipoint_pool3d": "RoIPointPool3dFunction",
    "rotated_feature_align": "RotatedFeatureAlignFunction",
    "scatter_points": "_DynamicScatter",
    "sparse_conv": "SparseConv4d SparseConvolution SubMConv4d",
    "sparse_functional": (
        "SparseConvFunction SparseInverseConvFunction SparseMaxPoolFunction SubMConvFunction "
        "indice_conv indice_inverse_conv indice_maxpool indice_subm_conv"
    ),
    "sparse_modules": "RemoveGrid ToDense",
    "sparse_ops": (
        "fused_indice_conv get_conv_output_size get_deconv_output_size get_indice_pairs indice_conv "
        "indice_conv_backward indice_maxpool indice_maxpool_backward"
    ),
    "sparse_pool": "SparseMaxPool",
    "sync_bn": "SyncBatchNormFunction",
    "three_interpolate": "ThreeInterpolate",
    "three_nn": "ThreeNN",
    "tin_shift": "TINShiftFunction",
    "upfirdn2d": "downsample2d",
    "voxelize": "_Voxelization",
}
# What `mmcv.parallel` exports, in mmcv 1.x, the last to have it.
_PARALLEL = {
    "collate": "collate",
    "data_container": "DataContainer",
    "data_parallel": "MMDataParallel",
    "distributed": "MMDistributedDataParallel",
    "scatter_gather": "scatter scatter_kwargs",
    "utils": "is_module_wrapper",
}

EXPORTED = {
    package: [name for names in table.values() for name in names.split()]
    for package, table in (("mmcv.ops", _OPS), ("mmcv.parallel", _PARALLEL))
}
SUBMODULES = {
    **{
        f"mmcv.ops.{submodule}": f"{_OPS.get(submodule, '')} {_SUBMODULE_ONLY.get(submodule, '')}".split()
        for submodule in {**_OPS, **_SUBMODULE_ONLY}
    },
    **{f"mmcv.parallel.{submodule}": names.split() for submodule, names in _PARALLEL.items()},
}
