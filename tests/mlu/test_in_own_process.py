"""The simulated MLU can't be undone, so all that needs it runs in one process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mmops
from mmops.testing import simulate_mlu
from tests.versions import needs_torch

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(hasattr(torch, "mlu"), reason="this process has an MLU already")


@needs_torch("2.10", "the simulated MLU")
@pytest.mark.slow
def test_every_test_that_takes_a_device_passes_on_the_mlu(pytestconfig):
    backends = ["--mmops-backend", "mlu", "--mmops-backend", "reference"]
    # The conformance cases and the tests with the `device` fixture have the device in their ids.
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--mmops-simulate-mlu", *backends]
    # An op that the MLU has no kernel for is meant to fall back.
    filters = [*pytestconfig.getini("filterwarnings"), "ignore:(?s).*mlu. has no:mmops.FallbackWarning"]
    command += ["-k", "mlu:1 or simulated", "-o", "filterwarnings=" + "\n".join(filters)]
    run = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-20_000:] + run.stderr[-4_000:]
    table = run.stdout.partition("Backend 'mlu' on mlu:1")[2].partition("Backend 'reference' on mlu:1")[0]
    for op in (
        "roi_align",
        "deform_roi_pool",
        "nms",
        "batched_nms",
        "deform_conv2d",
        "modulated_deform_conv2d",
    ):
        assert re.search(rf"^{op} +passed +not provided +passed +passed", table, re.MULTILINE), table
    for op in ("scatter", "gather"):
        assert re.search(rf"^{op}( +passed){{4}}( +passed| +-)+$", table, re.MULTILINE), table


def test_the_backend_is_off_without_torch_mlu():
    backend = next(each for each in mmops.list_backends() if each.name == "mlu")
    assert backend.why_unavailable() == "torch_mlu is not installed"


@pytest.mark.parametrize(("found", "reason"), [(True, None), (False, "torch_mlu finds no device")])
def test_the_backend_turns_on_when_torch_mlu_finds_a_device(found, reason, tmp_path, monkeypatch):
    from mmops.backends.mlu import _unavailable

    stand_in = f"import torch, types\ntorch.mlu = types.SimpleNamespace(is_available=lambda: {found})"
    (tmp_path / "torch_mlu.py").write_text(stand_in)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert _unavailable() == reason
    finally:
        del sys.modules["torch_mlu"], torch.mlu


@needs_torch("2.10", "the simulated MLU")
@pytest.mark.parametrize("devices", [0, -1, 65, 1.5, "2", True])
def test_a_bad_count_of_devices_changes_nothing(devices):
    with pytest.raises(ValueError, match="devices must be an integer from 1 to 64"):
        simulate_mlu(devices)
    assert not hasattr(torch, "mlu")
