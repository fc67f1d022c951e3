"""The operators, under mmcv's names and in its submodules."""

from mmops.ops.active_rotated_filter import active_rotated_filter
from mmops.ops.assign_score_withk import assign_score_withk
from mmops.ops.ball_query import ball_query
from mmops.ops.bbox import bbox_overlaps
from mmops.ops.bezier_align import BezierAlign, bezier_align
from mmops.ops.bias_act import bias_act
from mmops.ops.border_align import BorderAlign, border_align
from mmops.ops.box_iou_quadri import box_iou_quadri
from mmops.ops.box_iou_rotated import box_iou_rotated
from mmops.ops.carafe import CARAFE, CARAFENaive, CARAFEPack, carafe, carafe_naive
from mmops.ops.cc_attention import CrissCrossAttention
from mmops.ops.chamfer_distance import chamfer_distance
from mmops.ops.contour_expand import contour_expand
from mmops.ops.conv2d_gradfix import conv2d, conv_transpose2d
from mmops.ops.convert_color import convert_color
from mmops.ops.convex_iou import convex_giou, convex_iou
from mmops.ops.corner_pool import CornerPool
from mmops.ops.correlation import Correlation
from mmops.ops.dcnv3 import DCNv3, dcnv3
from mmops.ops.dcnv4 import DCNv4, dcnv4
from mmops.ops.deform_conv import DeformConv2d, DeformConv2dPack, deform_conv2d
from mmops.ops.deform_roi_pool import (
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
    deform_roi_pool,
)
from mmops.ops.diff_iou_rotated import diff_iou_rotated_2d, diff_iou_rotated_3d
from mmops.ops.filtered_lrelu import filtered_lrelu
from mmops.ops.flip import flip
from mmops.ops.focal_loss import SigmoidFocalLoss, SoftmaxFocalLoss, sigmoid_focal_loss, softmax_focal_loss
from mmops.ops.furthest_point_sample import furthest_point_sample, furthest_point_sample_with_dist
from mmops.ops.fused_bias_leakyrelu import FusedBiasLeakyReLU, fused_bias_leakyrelu
from mmops.ops.gather_points import gather_points
from mmops.ops.group_points import GroupAll, QueryAndGroup, grouping_operation
from mmops.ops.iou3d import (
    boxes_iou3d,
    boxes_iou_bev,
    boxes_overlap_bev,
    nms3d,
    nms3d_normal,
    nms_bev,
    nms_normal_bev,
)
from mmops.ops.knn import knn
from mmops.ops.masked_conv import MaskedConv2d, masked_conv2d
from mmops.ops.merge_cells import BaseMergeCell, ConcatCell, GlobalPoolingCell, SumCell
from mmops.ops.min_area_polygons import min_area_polygons
from mmops.ops.modulated_deform_conv import (
    ModulatedDeformConv2d,
    ModulatedDeformConv2dPack,
    modulated_deform_conv2d,
)
from mmops.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn,
    multi_scale_deformable_attn_pytorch,
)
from mmops.ops.nms import batched_nms, nms
from mmops.ops.nms_match import nms_match
from mmops.ops.nms_rotated import nms_quadri, nms_rotated
from mmops.ops.pixel_group import pixel_group
from mmops.ops.point_sample import SimpleRoIAlign, point_sample, rel_roi_point_to_rel_img_point
from mmops.ops.points_in_boxes import points_in_boxes_all, points_in_boxes_cpu, points_in_boxes_part
from mmops.ops.points_in_polygons import points_in_polygons
from mmops.ops.points_sampler import PointsSampler
from mmops.ops.prroi_pool import PrRoIPool, prroi_pool
from mmops.ops.psa_mask import PSAMask
from mmops.ops.pyramid_roi_align import MultiScaleRoIAlign, pyramid_roi_align
from mmops.ops.python_function import python_function
from mmops.ops.riroi_align_rotated import RiRoIAlignRotated, riroi_align_rotated
from mmops.ops.roi_align import RoIAlign, roi_align
from mmops.ops.roi_align_rotated import RoIAlignRotated, roi_align_rotated
from mmops.ops.roi_pool import RoIPool, roi_pool
from mmops.ops.roiaware_pool3d import RoIAwarePool3d
from mmops.ops.roipoint_pool3d import RoIPointPool3d
from mmops.ops.rotated_feature_align import rotated_feature_align
from mmops.ops.rounded_roi_pool import rounded_roi_pool
from mmops.ops.saconv import SAConv2d
from mmops.ops.scatter_points import DynamicScatter, dynamic_scatter
from mmops.ops.soft_nms import soft_nms
from mmops.ops.sparse_conv import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
    sparse_convolution,
    sparse_weight_layout,
)
from mmops.ops.sparse_modules import SparseModule, SparseSequential
from mmops.ops.sparse_pool import SparseMaxPool2d, SparseMaxPool3d, sparse_max_pool
from mmops.ops.sparse_rulebook import sparse_rulebook
from mmops.ops.sparse_structure import SparseConvTensor, scatter_nd
from mmops.ops.ssd_random_crop import ssd_random_crop
from mmops.ops.sync_bn import SyncBatchNorm
from mmops.ops.three_interpolate import three_interpolate
from mmops.ops.three_nn import three_nn
from mmops.ops.tin_shift import TINShift, tin_shift
from mmops.ops.transpose import transpose
from mmops.ops.upfirdn2d import filter2d, upfirdn2d, upsample2d
from mmops.ops.voxelize import Voxelization, voxelization

__all__ = [
    "CARAFE",
    "BaseMergeCell",
    "BezierAlign",
    "BorderAlign",
    "CARAFENaive",
    "CARAFEPack",
    "ConcatCell",
    "CornerPool",
    "Correlation",
    "CrissCrossAttention",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "DynamicScatter",
    "FusedBiasLeakyReLU",
    "GlobalPoolingCell",
    "GroupAll",
    "MaskedConv2d",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformRoIPoolPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "MultiScaleRoIAlign",
    "PSAMask",
    "PointsSampler",
    "PrRoIPool",
    "QueryAndGroup",
    "RiRoIAlignRotated",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIAwarePool3d",
    "RoIPointPool3d",
    "RoIPool",
    "SAConv2d",
    "SigmoidFocalLoss",
    "SimpleRoIAlign",
    "SoftmaxFocalLoss",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "SumCell",
    "SyncBatchNorm",
    "TINShift",
    "Voxelization",
    "active_rotated_filter",
    "assign_score_withk",
    "ball_query",
    "batched_nms",
    "bbox_overlaps",
    "bezier_align",
    "bias_act",
    "border_align",
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou3d",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "carafe",
    "carafe_naive",
    "chamfer_distance",
    "contour_expand",
    "conv2d",
    "conv_transpose2d",
    "convert_color",
    "convex_giou",
    "convex_iou",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "deform_roi_pool",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "dynamic_scatter",
    "filter2d",
    "filtered_lrelu",
    "flip",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "fused_bias_leakyrelu",
    "gather_points",
    "grouping_operation",
    "knn",
    "masked_conv2d",
    "min_area_polygons",
    "modulated_deform_conv2d",
    "multi_scale_deformable_attn",
    "multi_scale_deformable_attn_pytorch",
    "nms",
    "nms3d",
    "nms3d_normal",
    "nms_bev",
    "nms_match",
    "nms_normal_bev",
    "nms_quadri",
    "nms_rotated",
    "pixel_group",
    "point_sample",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "points_in_polygons",
    "prroi_pool",
    "pyramid_roi_align",
    "python_function",
    "rel_roi_point_to_rel_img_point",
    "riroi_align_rotated",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "rotated_feature_align",
    "rounded_roi_pool",
    "scatter_nd",
    "sigmoid_focal_loss",
    "soft_nms",
    "softmax_focal_loss",
    "sparse_convolution",
    "sparse_max_pool",
    "sparse_rulebook",
    "sparse_weight_layout",
    "ssd_random_crop",
    "three_interpolate",
    "three_nn",
    "tin_shift",
    "transpose",
    "upfirdn2d",
    "upsample2d",
    "voxelization",
]
