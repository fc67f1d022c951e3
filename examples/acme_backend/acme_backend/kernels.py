"""RoIAlign as two matrix products an RoI. mmops imports this module when it first needs a kernel."""

import math

import torch

from acme_backend import backend


def axis_weights(low, extent, bins, sampling_ratio, length):
    """Return how much each pixel of one axis counts in each bin: (bins, length)."""
    size = extent / bins
    grid = float(sampling_ratio or max(math.ceil(size), 0))
    start = low + torch.arange(bins)[:, None] * size
    number = torch.arange(int(min(grid, sampling_ratio or 2 * length + 8)))
    if grid > len(number):  # Of a huge RoI, take only the samples near the map.
        number = number + ((-1 - start) * (grid / size) - 2).floor().clamp(min=0)
    position = (start + (number + 0.5) * size / grid)[:, :, None]
    inside = (position >= -1) & (position <= length) & (number < grid)[..., None]
    closeness = 1 - (position.clamp(0, length - 1) - torch.arange(length)).abs()
    return closeness.clamp(min=0).where(inside, 0).sum(1) / max(grid, 1.0)


def finite_rois(input, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned):
    """Yield each RoI's row, image, and weights along y and x."""
    corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
    extents = (corners[:, 2:] - corners[:, :2]).clamp(min=-math.inf if aligned else 1)
    for row in (corners.isfinite().all(1) & extents.isfinite().all(1)).nonzero()[:, 0].tolist():
        y = axis_weights(corners[row, 1], extents[row, 1], output_size[0], sampling_ratio, input.shape[2])
        x = axis_weights(corners[row, 0], extents[row, 0], output_size[1], sampling_ratio, input.shape[3])
        yield row, int(rois[row, 0]), y, x


def unsupported(input, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned):
    return None if pool_mode == "avg" else "only average pooling is implemented"


@backend.kernel("roi_align", dtypes=(torch.float32,), unsupported=unsupported)
def roi_align(input, rois, output_size, *options):
    output = input.new_full((len(rois), input.shape[1], *output_size), math.nan)
    for row, image, y, x in finite_rois(input, rois, output_size, *options):
        output[row] = y @ input[image] @ x.T
    return output


@roi_align.backward(deterministic=True)
def roi_align_backward(grad_output, input, rois, *options):
    grad_input = torch.zeros_like(input)
    for row, image, y, x in finite_rois(input, rois, *options):
        grad_input[image] += y.T @ grad_output[row] @ x
    return grad_input
