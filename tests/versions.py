"""Skipping a test on a torch that lacks what it needs."""

import pytest
import torch


def needs_torch(version, what):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"{what} needs torch {version}")
