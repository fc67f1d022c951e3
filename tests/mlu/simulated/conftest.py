"""These tests need two MLUs. Run them with `pytest --mmops-simulate-mlu tests/mlu/simulated`."""

import torch


def pytest_ignore_collect():
    return None if hasattr(torch, "mlu") else True
