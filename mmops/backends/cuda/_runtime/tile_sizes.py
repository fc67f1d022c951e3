"""How much work one program of each kernel takes. No size has been tuned on a GPU.

A kernel reads its row each time it is launched, and gives the same result for any powers of two there.
"""

from typing import NamedTuple


class TileSize(NamedTuple):
    """The rows and columns of a program's tile, and the warps of 32 threads that share it."""

    rows: int
    columns: int
    warps: int


# A row a line, whose comment says what the rows and columns are. A tile with one axis has 1 column.
TILE_SIZES = {
    # Images and maps
    "convert_color": TileSize(1024, 1, 4),  # Pixels.
    "transpose": TileSize(64, 64, 8),  # Of a matrix.
    "carafe": TileSize(32, 64, 8),  # Source pixels, channels.
    "carafe_planar": TileSize(128, 8, 4),  # Source pixels, channels.
    "carafe_features_backward": TileSize(128, 8, 4),  # Source pixels, channels.
    "carafe_masks_backward": TileSize(128, 8, 4),  # Source pixels, taps.
    "deform_conv": TileSize(16, 64, 4),  # Samples, channels.
    "deform_conv_backward": TileSize(8, 64, 4),  # Samples, channels.
    "deform_attn": TileSize(4, 128, 4),  # Queries, channels.
    "deform_attn_backward": TileSize(4, 128, 4),  # Queries, channels.
    "pool": TileSize(16, 64, 4),  # Bins, channels.
    "pool_backward": TileSize(2, 128, 1),  # Bins, channels.
    "pool_planar": TileSize(128, 8, 4),  # Bins, channels.
    "pool_planar_backward": TileSize(128, 8, 4),  # Bins, channels.
    # Filters and motion
    "correlation": TileSize(128, 8, 4),  # Pixels, displacements.
    "correlation_backward": TileSize(128, 8, 4),  # Pixels, channels.
    "upfirdn2d": TileSize(512, 1, 4),  # Output pixels.
    # Point clouds: neighbours and groups
    "furthest_in_registers": TileSize(4096, 1, 16),  # Points; a larger cloud is streamed.
    "furthest_streamed": TileSize(2048, 1, 16),  # Points.
    "ball_query": TileSize(4, 128, 1),  # Centres, points.
    "three_nearest": TileSize(128, 1, 2),  # Centres.
    "many_nearest": TileSize(2, 128, 1),  # Centres, points.
    "nearest_features": TileSize(16, 128, 4),  # Centres, points.
    "assign_score_withk": TileSize(16, 32, 4),  # Neighbours, channels.
    "group_points": TileSize(4, 256, 4),  # Channels, positions.
    # Losses
    "focal_loss": TileSize(512, 1, 4),  # Logits.
    # Point clouds: voxels and boxes
    "voxel_keys": TileSize(512, 1, 4),  # Points.
    "voxel_fill": TileSize(128, 4, 4),  # Slots of voxels, and columns of a point.
    "reduce_groups": TileSize(8, 32, 1),  # Points of one voxel or cell, and channels.
    "dynamic_scatter_backward": TileSize(32, 32, 4),  # Points and channels.
    "points_in_boxes": TileSize(128, 8, 4),  # Points and boxes.
    "scan_box": TileSize(1024, 1, 8),  # Points that are tried against one box.
    "roipoint_gather": TileSize(32, 32, 4),  # Sampled points and channels.
    # Boxes
    "bbox_overlaps": TileSize(16, 64, 4),  # First boxes, second boxes.
    "box_iou_quadri": TileSize(4, 32, 4),  # First boxes, second boxes.
    "box_iou_rotated": TileSize(8, 32, 4),  # First boxes, second boxes.
    "aligned_overlaps": TileSize(128, 1, 4),  # Pairs.
    "prepare_boxes": TileSize(128, 1, 4),  # Boxes.
    "nms": TileSize(8, 1, 2),  # Earlier boxes, each against a word of 64 later ones.
    "nms_quadri": TileSize(2, 1, 4),  # Earlier boxes.
    "nms_rotated": TileSize(2, 1, 2),  # Earlier boxes.
    "nms_sweep": TileSize(64, 1, 8),  # Words in a panel.
    "diff_iou_rotated_backward": TileSize(128, 1, 4),  # Pairs.
    # Polygons
    "convex_hulls": TileSize(64, 1, 2),  # Point sets.
    "convex_iou": TileSize(16, 4, 2),  # Hulls, quadrilaterals.
    "convex_giou": TileSize(32, 1, 1),  # Pairs.
    "points_in_polygons": TileSize(16, 32, 4),  # Points, quadrilaterals.
    "box_intersection": TileSize(4, 1, 1),  # Pairs.
    # Sparse convolution
    "sparse_convolution": TileSize(64, 64, 4),  # Output sites and channels.
    "sparse_pool": TileSize(32, 32, 4),  # Sites and channels.
    "sparse_rulebook": TileSize(256, 1, 4),  # Sites.
    "sparse_weight_gradient": TileSize(64, 64, 4),  # Input and output channels.
}
