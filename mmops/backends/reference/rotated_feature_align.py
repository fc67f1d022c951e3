import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import pixel_rows, pool_points


@backend.kernel("rotated_feature_align")
def rotated_feature_align(features: Tensor, boxes: Tensor, spatial_scale: float, points: int) -> Tensor:
    images, channels, height, width = features.shape
    boxes = boxes.view(-1, 5)
    y, x, w, h = (boxes[:, :4] * spatial_scale).split(1, dim=1)
    if points == 5:
        cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
        along_w, along_h = w * w.new_tensor([0.5, -0.5, -0.5, 0.5]), h * h.new_tensor([0.5, 0.5, -0.5, -0.5])
        y = torch.cat([y, y + along_w * sin + along_h * cos], dim=1)
        x = torch.cat([x, x + along_w * cos - along_h * sin], dim=1)
    pixels, area = pixel_rows(features), height * width
    origin = torch.arange(images, device=boxes.device).repeat_interleave(area) * area
    refined = pixels + pool_points(pixels, origin, y, x, (height, width), "sum")
    refined = refined.where((y.isfinite() & x.isfinite()).all(1, keepdim=True), torch.nan)
    return refined.view(images, height, width, channels).permute(0, 3, 1, 2).to(features.dtype)
