import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def in_new_process():
    """Run a program with these variables set, or unset by None, and return what it prints."""

    def run(program, cwd=Path(__file__).parents[2], **variables):
        environment = {
            name: str(value) for name, value in (os.environ | variables).items() if value is not None
        }
        finished = subprocess.run(
            [sys.executable, "-c", program],
            cwd=cwd,
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished.stdout.strip()

    return run
