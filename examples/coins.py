"""The demo's data: the photograph of Greek coins from Pompeii that ships with scikit-image.

The photograph is the Brooklyn Museum's, with no known copyright restrictions. It has no labels, so the
boxes here come from segmenting it. The upper half trains the detector, which never sees the lower.
"""

import numpy as np
import torch
from scipy import ndimage
from skimage import data, filters, measure, segmentation
from torch import Tensor

from mmops.ops import roi_align

SPLIT_ROW = 152  # Between the second and the third row of coins.


def load_halves() -> list[tuple[Tensor, Tensor]]:
    """Return the upper and the lower half: each an image `(1, H, W)` in 0..1, and its boxes."""
    photo = data.coins()
    seeds = np.select([photo < 30, photo > 150], [1, 2])
    coins = ndimage.binary_fill_holes(segmentation.watershed(filters.sobel(photo), seeds) == 2)
    regions = [each.bbox for each in measure.regionprops(measure.label(coins)) if each.area > 500]
    boxes = torch.tensor(regions, dtype=torch.float32)[:, [1, 0, 3, 2]]
    image, lower = torch.from_numpy(photo)[None] / 255, boxes[:, 1] > SPLIT_ROW
    shift = torch.tensor([0, SPLIT_ROW, 0, SPLIT_ROW])
    return [(image[:, :SPLIT_ROW], boxes[~lower]), (image[:, SPLIT_ROW:], boxes[lower] - shift)]


class RandomCrops(torch.utils.data.Dataset):
    """Squares of one image, at random places, zooms and brightnesses, and flipped at random."""

    def __init__(self, image: Tensor, boxes: Tensor, size: int = 128) -> None:
        self.image, self.boxes, self.size = image, boxes, size

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, _: int) -> dict[str, Tensor]:
        height, width = self.image.shape[1:]
        side = torch.empty(()).uniform_(0.55, 1.0) * height
        corner = torch.rand(2) * (torch.tensor([width, height]) - side)
        window = torch.cat([torch.zeros(1), corner, corner + side])[None]
        crop = roi_align(self.image[None], window, self.size)[0]
        boxes = (self.boxes - corner.repeat(2)) * self.size / side
        for axis in (0, 1):
            if torch.rand(()) < 0.5:
                crop = crop.flip(2 - axis)
                boxes[:, [axis, axis + 2]] = self.size - boxes[:, [axis + 2, axis]]
        gain, gamma = torch.empty(2).uniform_(0.6, 1.5)
        return {"image": gain * crop**gamma, "boxes": boxes}
