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
    # Point clouds: neighbours and groups
    # Losses
    "focal_loss": TileSize(512, 1, 4),  # Logits.
    # Point clouds: voxels and boxes
    # Boxes
    "diff_iou_rotated_backward": TileSize(128, 1, 4),  # Pairs.
    # Sparse convolution
}
