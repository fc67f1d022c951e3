"""Pairs of rotated boxes that are hard to intersect, and their overlaps according to Shapely."""

import math

import numpy as np
import shapely
import torch


def _decades(rng, count, low, high):
    return 10 ** rng.uniform(low, high, count)


def _boxes(rng, count, field=100.0):
    """A third of the angles are whole quarter turns, where sides are parallel to the axes."""
    angles = np.where(
        rng.random(count) < 1 / 3, rng.integers(-4, 5, count) * math.pi / 2, rng.uniform(-7, 7, count)
    )
    return np.column_stack([rng.uniform(-field, field, (count, 2)), rng.uniform(1, 150, (count, 2)), angles])


def _moved(boxes, along_w, along_h):
    """Move boxes in their own frames."""
    cos, sin, moved = np.cos(boxes[:, 4]), np.sin(boxes[:, 4]), boxes.copy()
    moved[:, 0] += along_w * cos - along_h * sin
    moved[:, 1] += along_w * sin + along_h * cos
    return moved


def anywhere(rng, count):
    return _boxes(rng, count, 50), _boxes(rng, count, 50)


def identical(rng, count):
    boxes = _boxes(rng, count)
    return boxes, boxes.copy()


def nearly_identical(rng, count):
    boxes = _boxes(rng, count)
    noise = rng.normal(size=(count, 5)) * _decades(rng, (count, 1), -9, -2) * rng.integers(0, 2, (count, 5))
    return boxes, boxes + noise


def sharing_sides_and_corners(rng, count):
    """Each side of the second lies on a line through the first's sides or centre."""
    first = _boxes(rng, count)
    factors = rng.choice([0.5, 1, 2], (count, 2))
    steps = (rng.integers(-1, 2, (count, 2)) + factors * rng.choice([-1, 1], (count, 2))) / 2
    second = _moved(first, *(steps * first[:, 2:4]).T)
    second[:, 2:4] *= factors
    return first, second


def corner_on_a_side(rng, count):
    first, second = _boxes(rng, count), _boxes(rng, count)
    second[:, :2] = _moved(first, first[:, 2] / 2, first[:, 3] * rng.choice([-0.5, 0, 0.3], count))[:, :2]
    return first, _moved(second, second[:, 2] / 2, second[:, 3] / 2)


def nested(rng, count):
    """The small one is inside, or across a side."""
    outer, inner = _boxes(rng, count), _boxes(rng, count)
    inner[:, :2] = _moved(outer, outer[:, 2] * rng.choice([0, 0.2, 0.5], count), 0)[:, :2]
    inner[:, 2:4] *= _decades(rng, (count, 1), -6, -1)
    return inner, outer


def sliver_and_box(rng, count):
    sliver, box = _boxes(rng, count, 1), _boxes(rng, count, 1)
    sliver[:, 2], sliver[:, 3] = _decades(rng, count, -7, -1), rng.uniform(100, 3000, count)
    box[:, 2:4] *= _decades(rng, (count, 1), -2.5, 0)
    return box, sliver


def two_slivers(rng, count):
    first = _boxes(rng, count, 1)
    first[:, 2], first[:, 3] = _decades(rng, count, -5, -1), rng.uniform(100, 3000, count)
    second = _moved(first, *(first[:, 2:4] * rng.uniform(-0.6, 0.6, (count, 2))).T)
    second[:, 4] += rng.normal(size=count) * first[:, 2] / first[:, 3] * _decades(rng, count, -2, 2)
    return first, second


def far_from_the_origin(rng, count):
    first, second = _boxes(rng, count, 1), _boxes(rng, count, 1)
    place, scale = rng.uniform(-1e5, 1e5, (count, 2)), _decades(rng, (count, 1), -2, 0)
    for boxes in (first, second):
        boxes[:, :2] += place
        boxes[:, 2:4] *= scale
    return first, second


KINDS = {
    kind.__name__: kind
    for kind in (
        anywhere,
        identical,
        nearly_identical,
        sharing_sides_and_corners,
        corner_on_a_side,
        nested,
        sliver_and_box,
        two_slivers,
        far_from_the_origin,
    )
}


def draw(kind, count, dtype=torch.float32, seed=0):
    return [torch.from_numpy(boxes).to(dtype) for boxes in KINDS[kind](np.random.default_rng(seed), count)]


def draw_all(count, dtype=torch.float32):
    return [torch.cat(side) for side in zip(*(draw(kind, count, dtype) for kind in KINDS), strict=True)]


def corners(boxes):
    """Return `(N, 4, 2)` in float64, for rotated boxes or quadrilaterals."""
    boxes = boxes.detach().cpu().double().numpy()
    if boxes.shape[1] == 8:
        return boxes.reshape(-1, 4, 2)
    cx, cy, w, h, angle = boxes.T[:, :, None]
    points = cx + 1j * cy + np.exp(1j * angle) * (w * [1, -1, -1, 1] + 1j * h * [1, 1, -1, -1]) / 2
    return np.stack([points.real, points.imag], axis=2)


def as_quadrilaterals(boxes):
    return torch.from_numpy(corners(boxes)).flatten(1).to(boxes.dtype)


def shapely_overlaps(first, second, mode="iou"):
    """Compare aligned pairs.

    Shapely's floating-point overlay now and then returns nothing for nearly coincident outlines. On a
    fixed grid it is robust, and this one is as fine as the pair's coordinates allow.
    """
    one, other = corners(first), corners(second)
    one, other = one - one[:, :1], other - one[:, :1]
    extent = np.maximum(np.abs(np.concatenate([one, other], axis=1)).max((1, 2), keepdims=True), 1e-300)
    one, other = shapely.polygons(one / extent), shapely.polygons(other / extent)
    shared = shapely.area(shapely.intersection(one, other, grid_size=2.0**-49))
    whole = shapely.area(one) if mode == "iof" else shapely.area(one) + shapely.area(other) - shared
    return torch.from_numpy(np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0))


def shapely_matrix(first, second):
    pairs = first.repeat_interleave(len(second), 0), second.repeat(len(first), 1)
    return shapely_overlaps(*pairs).view(len(first), len(second))


def with_hostile_values(boxes, seed=0):
    """Overwrite about one value in twenty."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.tensor([math.nan, math.inf, -math.inf, 0, -5, 1e30, -1e30, 1e-30]).to(boxes.dtype)
    drawn = values[torch.randint(len(values), boxes.shape, generator=generator)]
    return drawn.where(torch.rand(boxes.shape, generator=generator) < 0.05, boxes)
