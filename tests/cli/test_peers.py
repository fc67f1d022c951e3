import importlib.util
import subprocess
import sys

import pytest
import torch

from mmops._core import run
from mmops.bench.measure import Result, measure
from mmops.bench.openvino_peer import openvino_call
from mmops.bench.workload import Setup, find_workloads

needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")


@needs_openvino
def test_openvino_never_loads_its_telemetry_even_where_that_is_installed(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was loaded')")

    def error_of(code):
        command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {code}"]
        return subprocess.run(command, capture_output=True, text=True).stderr

    assert "the telemetry was loaded" in error_of("import openvino")
    assert not error_of("from mmops.bench.openvino_peer import import_openvino; import_openvino().Core()")


@needs_openvino
def test_openvino_keeps_inputs_that_nobody_else_holds():
    call = openvino_call(
        "Add", {"a": torch.full((1000,), 1.0), "b": torch.full((1000,), 2.0)}, constants=["b"]
    )
    litter = [torch.zeros(1000) for _ in range(100)]
    assert call().tolist() == (litter[0] + 3).tolist()


@needs_openvino
@pytest.mark.parametrize("name", ["nms/100", "batched_nms/10000"])
def test_the_peers_of_nms_agree(name):
    result = measure(*find_workloads([name], "cpu"), torch.device("cpu"), 0)
    assert "openvino" in result.peers_ms and not result.absent_peers


def test_the_compiled_peer_is_left_out_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    result = measure(*find_workloads(["sigmoid_focal_loss/train"], "cpu"), torch.device("cpu"), 0)
    assert result.absent_peers == {"torch.compile": "it needs the C++ compiler absent++"}


def test_a_compiled_reference_agrees_and_takes_the_place_of_the_kernel(monkeypatch):
    contest = find_workloads(["gather_points/3dssd-train"], "cpu")[0].build(Setup(torch.device("cpu")))
    expected = contest.ours()
    monkeypatch.setattr(run, "forward", None)
    contest.compare(contest.peers["torch.compile"].prepare()(), expected)


@pytest.mark.parametrize(("target_of", "is_missed"), [(None, True), ("slow", False), ("absent", True)])
def test_a_target_may_be_stated_against_a_slower_peer(target_of, is_missed):
    result = Result("op", target=5, ms=1, peers_ms={"fast": 2, "slow": 6}, ratio=2, target_of=target_of)
    assert result.misses_target() == is_missed
