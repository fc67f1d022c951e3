"""Skipping a test on a torch that lacks what it needs."""

import pytest

from mmops._versions import TORCH


def needs_torch(version, what):
    too_old = tuple(map(int, version.split("."))) > TORCH
    return pytest.mark.skipif(too_old, reason=f"{what} needs torch {version}")
