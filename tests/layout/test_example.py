import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples/layouts.py"


def test_the_example_draws_every_stage(tmp_path):
    finished = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("-> NHWC") == 4
    sheet = np.asarray(Image.open(tmp_path / "stages.png"))
    for row in np.split(sheet, 4):
        stages = [row[22:, 220 * at : 220 * (at + 1)] for at in range(5)]
        assert all(len(np.unique(stage)) > 100 for stage in stages)
        assert not np.array_equal(stages[1], stages[2]) and not np.array_equal(stages[2], stages[3])
