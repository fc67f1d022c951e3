import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._pooling import pixel_rows, pool_points


@backend.kernel("border_align")
def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    (images, _, height, width), count = input.shape, boxes.shape[1]
    x1, y1, x2, y2 = boxes.unbind(2)
    y = _evenly(torch.stack([y1, y1, y2, y2], 1), torch.stack([y1, y2, y2, y1], 1), pool_size)
    x = _evenly(torch.stack([x1, x1, x2, x2], 1), torch.stack([x2, x1, x1, x2], 1), pool_size)
    # Each side's quarter of the channels is a map of its own.
    pixels = pixel_rows(input.view(4 * images, -1, height, width))
    origin = torch.arange(4 * images, device=boxes.device).repeat_interleave(count) * (height * width)
    largest = pool_points(pixels, origin, y, x, (height, width), "max")
    largest = largest.where((y.isfinite() & x.isfinite()).all(1, keepdim=True), torch.nan)
    return largest.view(images, 4, count, -1).permute(0, 3, 2, 1).to(input.dtype)


def _evenly(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """Return a row of positions for each side. The last is `end` itself, lest it be rounded off the map."""
    start, end = start.view(-1, 1), end.view(-1, 1)
    step = (end - start) / start.new_full((1,), steps)
    return torch.cat([start + torch.arange(steps, device=start.device, dtype=start.dtype) * step, end], dim=1)
