"""DCNv3 point by point, in pixels, with the rules of the original's CUDA kernel."""

import itertools
import math

import torch


def bilinear(pixels, x, y):
    """Sample `(H, W, channels)`. A point on the padding, or beyond it, gives zeros with no slope."""
    height, width, channels = pixels.shape
    total = pixels.new_zeros(channels) + 0 * (x + y)
    if -1 < x < width and -1 < y < height:
        left, top = math.floor(x.item()), math.floor(y.item())
        for row, column in itertools.product((top, top + 1), (left, left + 1)):
            if 0 <= row < height and 0 <= column < width:
                across = x - left if column > left else 1 - (x - left)
                total = total + pixels[row, column] * across * (y - top if row > top else 1 - (y - top))
    return total


def plain_dcnv3(input, offset, mask, kernel, stride, padding, dilation, groups, scale, remove_center):
    taps = [(i, j) for i in range(kernel[1]) for j in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[1] // 2, kernel[0] // 2))
    reach = [dilation[axis] * (kernel[axis] - 1) // 2 for axis in (0, 1)]
    maps, results = input.unflatten(3, (groups, -1)), []
    for image, row, column, group in itertools.product(*map(range, (*offset.shape[:3], groups))):
        total = 0
        for point, (i, j) in enumerate(taps, group * len(taps)):
            dx, dy = offset[image, row, column, 2 * point : 2 * point + 2]
            x = column * stride[1] - padding[1] + reach[1] + (i * dilation[1] - reach[1] + dx) * scale
            y = row * stride[0] - padding[0] + reach[0] + (j * dilation[0] - reach[0] + dy) * scale
            total = total + mask[image, row, column, point] * bilinear(maps[image, :, :, group], x, y)
        results.append(total)
    return torch.stack(results).view(*offset.shape[:3], -1)


def packed(offset, mask, groups):
    """Lay offsets and weights out as DCNv4 takes them, with 3 spare entries."""
    by_group = torch.cat([offset.unflatten(3, (groups, -1)), mask.unflatten(3, (groups, -1))], dim=4)
    return torch.nn.functional.pad(by_group.flatten(3), (0, 3), value=9.0)
