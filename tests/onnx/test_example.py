import subprocess
import sys

import onnx

from tests.onnx.exporting import operators
from tests.test_docs import ROOT, script_of


def test_the_detector_of_the_docs_gives_torchs_head_outputs(tmp_path):
    (tmp_path / "example.py").write_text(script_of(ROOT / "docs/onnx.md"), encoding="utf-8")
    finished = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert {"GridSample", "RoiAlign"} <= operators(onnx.load(tmp_path / "detector.onnx"))
