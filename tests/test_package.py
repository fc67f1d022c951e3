import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import sys, mmops.ops; print(*sys.modules)").split()
    assert not {"numba", "triton", "mmengine", "pytest", "sympy", "torch._dynamo", "rich"} & set(loaded)


@pytest.mark.slow
def test_the_demo_finds_the_unseen_coins_on_the_tuned_kernels(tmp_path):
    printed = python("examples/detect_coins.py", "--iterations", "300", "--output", str(tmp_path))
    assert "of 12 unseen coins" in printed
    for op in ("roi_align", "deform_roi_pool", "nms", "batched_nms"):
        assert f"\n{op} ran on cpu\n" in printed
    assert (tmp_path / "coins.png").read_bytes().startswith(b"\x89PNG")
