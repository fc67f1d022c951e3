"""The CPU kernels with every array access checked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROBE = """
import numpy as np
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._simd import lane_sum, load_first
import numba
first = step(lambda array, count: lane_sum(load_first(array, 0, count)))
total = numba.njit(lambda array, count: first(array, count))
print(total(np.ones(5), 5), flush=True)
total(np.ones(5), 6)
"""


def run_checked(*arguments):
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )


def test_the_check_reaches_vector_loads():
    finished = run_checked("-c", PROBE)
    assert finished.stdout == "5.0\n" and "IndexError: vector access is out of bounds" in finished.stderr


@pytest.mark.slow
def test_the_samples_stay_in_bounds():
    chosen = "(cpu-cpu-float32 or cpu-cpu-uint8) and (values or strides)"
    finished = run_checked("-m", "pytest", "-q", "tests/test_conformance.py", "-k", chosen)
    assert finished.returncode == 0, finished.stdout
