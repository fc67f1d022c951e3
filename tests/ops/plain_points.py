"""Neighbours by loops over NumPy rows, and clouds that are hard for a tree."""

import numpy as np
import torch


def squares(points, centre):
    with np.errstate(all="ignore"):
        return sum(np.square(points - centre).T)


def nearest(points, centre, k):
    distances = squares(points, centre)
    order = [at for at in np.argsort(distances, kind="stable")[:k] if distances[at] < np.inf]
    return order + [0] * (k - len(order))


def in_ball(points, centre, inner, outer, k, no_hit=0):
    distances, real = squares(points, centre), points.dtype.type
    hits = np.flatnonzero((real(inner) ** 2 <= distances) & (distances < real(outer) ** 2) | (distances == 0))
    return ([*hits[:k]] + [hits[0]] * k)[:k] if len(hits) else [no_hit] + [0] * (k - 1)


def furthest(points, count):
    taken, distances = [0], np.where(np.isfinite(points).all(1), np.inf, 0)
    while len(taken) < count:
        distances = np.fmin(distances, squares(points, points[taken[-1]]))
        taken.append(distances.argmax())
    return taken


def _with_rows(points, rows, value):
    points[rows] = value
    return points


CLOUDS = {
    "uniform": lambda n: torch.rand(n, 3),
    "double": lambda n: torch.rand(n, 3, dtype=torch.float64) * 1e-3 + 1e3,
    "lattice": lambda n: torch.randint(7, (n, 3)) / 8,
    "all equal": lambda n: torch.ones(n, 3),
    "a sorted line": lambda n: torch.linspace(1, 0, n)[:, None] * torch.tensor([1.0, 0, 0]),
    "one far outlier": lambda n: _with_rows(torch.rand(n, 3), 0, 1e9),
    "clusters of all scales": lambda n: torch.randn(n, 3) * 10.0 ** torch.randint(-20, 3, (n, 1)),
    "a third not finite": lambda n: _with_rows(
        torch.rand(n, 3), slice(0, n, 3), torch.tensor([0, np.nan, np.inf])
    ),
    "all NaN": lambda n: torch.full((n, 3), np.nan),
    "squares that overflow": lambda n: torch.randn(n, 3) * 1e19,
}
