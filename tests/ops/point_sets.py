"""Sets of nine points whose hulls are hard to find, quadrilaterals beside them, and Shapely's measures."""

import numpy as np
import shapely
import torch


def scattered(rng, count):
    return rng.normal(0, 4, (count, 9, 2))


def on_a_grid(rng, count):
    """Points repeat, and lie in line with each other and with the quadrilaterals' sides."""
    return 2.0 * rng.integers(-2, 3, (count, 9, 2))


def on_a_line(rng, count):
    """Up to rounding."""
    return rng.normal(0, 2, (count, 1, 2)) + rng.normal(0, 3, (count, 9, 1)) * rng.normal(size=(count, 1, 2))


def nearly_on_a_line(rng, count):
    return on_a_line(rng, count) + scattered(rng, count) * 10 ** rng.uniform(-16, -2, (count, 1, 1))


def repeated(rng, count):
    choices = rng.integers(0, rng.integers(1, 6, (count, 1, 1)), (count, 9, 1))
    return np.take_along_axis(scattered(rng, count), choices, 1)


def nearly_repeated(rng, count):
    return repeated(rng, count) + scattered(rng, count) * 10 ** rng.uniform(-16, -4, (count, 9, 1))


def on_a_circle(rng, count):
    angles = rng.uniform(0, 2 * np.pi, (count, 9))
    return 6 * np.stack([np.cos(angles), np.sin(angles)], axis=2)


def one_far_off(rng, count):
    points = scattered(rng, count)
    points[np.arange(count), rng.integers(0, 9, count)] *= 10 ** rng.uniform(1, 6, (count, 1))
    return points


KINDS = [
    scattered,
    on_a_grid,
    on_a_line,
    nearly_on_a_line,
    repeated,
    nearly_repeated,
    on_a_circle,
    one_far_off,
]


def quadrilaterals(rng, count):
    """Their sides never cross. Some are concave, half have whole coordinates, and half run backwards."""
    angles = (np.arange(4) + rng.uniform(0.15, 0.85, (count, 4)) + rng.uniform(0, 4, (count, 1))) * np.pi / 2
    corners = rng.uniform(3, 12, (count, 4, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    corners += rng.normal(0, 4, (count, 1, 2))
    corners[::2] = corners[::2].round()
    return np.where(rng.random((count, 1, 1)) < 0.5, corners, corners[:, ::-1])


def draw(count, dtype, kinds=KINDS):
    """Return point sets and quadrilaterals, `count` of each kind. A third lie far from the origin."""
    rng = np.random.default_rng(0)
    points = np.concatenate([kind(rng, count) for kind in kinds])
    quads = quadrilaterals(rng, len(points))
    place = rng.integers(-(10**4), 10**4, (len(points), 1, 2)) * (rng.random((len(points), 1, 1)) < 1 / 3)
    return [torch.from_numpy(each + place).flatten(1).to(dtype) for each in (points, quads)]


def as_points(rows):
    return rows.detach().cpu().double().reshape(len(rows), -1, 2).numpy()


def hulls(points):
    return shapely.convex_hull(shapely.multipoints(points))


def shapely_ious(pointsets, quads):
    """Return the IoU and the GIoU of aligned pairs. On a fixed grid, Shapely's overlay is robust."""
    points, corners = as_points(pointsets), as_points(quads)
    points, corners = points - corners[:, :1], corners - corners[:, :1]
    hull, quad = hulls(points), shapely.polygons(corners)
    solid = shapely.area(hull) > 1e-12
    shared = np.zeros(len(hull))
    near = shapely.clip_by_rect(hull[solid], -99, -99, 99, 99)  # The grid is too fine for far-off points.
    shared[solid] = shapely.area(shapely.intersection(near, quad[solid], grid_size=2.0**-40))
    union, joint = (
        shapely.area(hull) + shapely.area(quad) - shared,
        hulls(np.concatenate([points, corners], 1)),
    )
    return torch.from_numpy(shared / union), torch.from_numpy(
        shared / union - 1 + union / shapely.area(joint)
    )
