"""The package works without any one of the private names of torch that it reads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmops._core import torch_private
from tests.versions import needs_torch


def test_this_torch_has_them_all():
    assert [path for path, value in torch_private.PROBED.items() if value is None] == []


@needs_torch("2.7", "torch.func.debug_unwrap")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="one import of torch is shared by forking")
def test_without_each_in_turn():
    script = Path(__file__).with_name("without_a_name.py")
    finished = subprocess.run([sys.executable, script, *torch_private.PROBED], capture_output=True, text=True)
    assert finished.stdout.split() == list(torch_private.PROBED), finished.stderr
