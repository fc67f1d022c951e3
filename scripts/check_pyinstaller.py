"""Freeze a program that uses mmops, and run it. Arguments go to PyInstaller, which needs none.

PyInstaller does not find an editable installation, so `make test-pyinstaller` makes a plain one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import importlib
import inspect
import sys
import time

import torch

import mmops
from mmops.ops import nms, roi_align

assert sys.frozen and mmops.__file__.startswith(sys._MEIPASS)
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [4, 4, 8, 8]])
features = torch.ones(1, 2, 8, 8, requires_grad=True)
start = time.perf_counter()
with mmops.use_backend("cpu"):
    _, kept = nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5)
    roi_align(features, torch.nn.functional.pad(boxes[kept], (1, 0)), 2).sum().backward()
print(f"The first calls took {time.perf_counter() - start:.1f} s")
assert kept.tolist() == [0, 2] and round(features.grad.sum().item(), 4) == 2 * 2 * 4

assert {"cpu", "cuda", "mlu", "reference"} <= {backend.name for backend in mmops.list_backends()}
assert "def roi_align" in inspect.getsource(roi_align)
assert callable(mmops.compat.install)
for case in importlib.import_module("mmops.testing.conformance").cases(["reference"], ["bbox_overlaps"]):
    if case.check.__name__ == "values":
        case.run()
print("The frozen program's results are right")
"""


def main() -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM, encoding="utf-8")
        freeze = [sys.executable, "-m", "PyInstaller", *sys.argv[1:], "program.py"]
        subprocess.run(freeze, cwd=folder, env=environment, check=True)
        places = [Path(folder, "dist", "program"), Path(folder, "dist")]
        program = shutil.which("program", path=os.pathsep.join(map(str, places)))
        for _ in ("compiles its kernels", "loads them"):
            subprocess.run([program], cwd=folder, env=environment, check=True)


if __name__ == "__main__":
    main()
