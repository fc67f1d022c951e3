"""Random boxes, and their overlap in plain Python."""

import math
import random

import torch


def iou(a, b, offset=0):
    """Return NaN, which passes no threshold, where there is no answer."""
    if not all(map(math.isfinite, [*a, *b])):
        return math.nan
    shared = math.prod(max(min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + offset, 0) for k in (0, 1))
    union = sum((x2 - x1 + offset) * (y2 - y1 + offset) for x1, y1, x2, y2 in (a, b)) - shared
    return shared / union if union else math.nan


def draw(seed, count=None):
    """Return float64 boxes and scores: a crowd with ties, duplicates, and for odd seeds broken boxes."""
    torch.manual_seed(seed)
    count = count or random.Random(seed).choice([1, 2, 15, 16, 17, 33, 100, 200])
    corners = torch.rand(count, 2, dtype=torch.float64) * 60 - 20
    boxes = torch.cat([corners, corners + 3 + 25 * torch.rand_like(corners)], dim=1)
    boxes[torch.randint(count, (2,))] = boxes[0].clone()
    if seed % 2:
        for value in (math.nan, math.inf, -math.inf, 1e30, -500):
            boxes[torch.randint(count, ()), torch.randint(4, ())] = value
        boxes[torch.randint(count, ())] = 5
    return boxes, torch.randint(-2, 50, (count,)).double() / 50
