"""Source in the manner of the repositories that the adapters serve."""

ATTENTION_IN_TORCH = """
from torch.nn.functional import grid_sample

def attend(value, value_spatial_shapes, sampling_locations, attention_weights):
    total, start = 0, 0
    for level, (height, width) in enumerate(value_spatial_shapes):
        maps = value[:, start : start + height * width].permute(0, 2, 3, 1).flatten(0, 1)
        grid = 2 * sampling_locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        weights = attention_weights[:, :, :, level].transpose(1, 2).flatten(0, 1)
        samples = grid_sample(maps.unflatten(2, (height, width)), grid, align_corners=False)
        total = total + (samples * weights[:, None]).sum(3)
        start += height * width
    return total.unflatten(0, (len(value), -1)).flatten(1, 2).mT
"""
