"""What an op can declare, tried on small ops that live in a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_declared_ops():
    """An op can't be unregistered, and the generic tests would find these."""
    cases = Path(__file__).with_name("declared_ops.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(cases)]
    finished = subprocess.run(command, cwd=cases.parents[2], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
