import json
import sys

import pytest
import torch

import mmops
from mmops.bench.measure import measure, scratch_mb
from mmops.bench.workload import Contest, Peer, Workload
from mmops.cli import main
from mmops.testing import temporary_backend

HOST = torch.device("cpu")


def test_info_has_a_row_for_each_op_and_the_reason_of_an_absent_backend(capsys):
    with temporary_backend(mmops.Backend("acme", "cpu", unavailable=lambda: "no [driver] found")):
        assert main(["info"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert set(mmops.list_ops()) <= set(rows)
    assert "f32 f64" in rows["nms"] and "unavailable: no [driver] found" in rows["acme"]


def test_bench_prints_a_table_and_writes_json(tmp_path, capsys):
    assert main(["bench", "NMS/1000", "--seconds", "0", "--json", str(tmp_path / "run.json")]) == 0
    assert "nms/1000" in capsys.readouterr().out
    report = json.loads((tmp_path / "run.json").read_text())
    (result,) = report["results"]
    assert report["format"] == 1 and set(result["peers_ms"]) >= {"torchvision", "onnxruntime", "opencv"}
    assert result["ratio"] == min(result["peers_ms"].values()) / result["ms"]


def test_bench_json_on_stdout_is_json_alone(capsys):
    assert main(["bench", "nms/1000", "--seconds", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["name"] == "nms/1000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["roi_alien"], "unknown workload 'roi_alien'"),
        (["--device", "tpu"], "--device must be one of"),
        (["--backend", "tpu"], "unknown backend 'tpu'"),
        (["--threads", "0"], "--threads: must be a whole number from 1 to 1024, got '0'"),
        (["nms/1000", "--backend", "mlu"], "mlu"),
        (["--json", "absent/run.json"], "a folder that exists"),
    ],
)
def test_bench_refuses_wrong_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def ones_against(prepare):
    return Workload("ones", lambda setup: Contest(lambda: torch.ones(2), {"peer": Peer(prepare)}), {"cpu": 1})


def test_a_peer_that_disagrees_is_not_timed():
    with pytest.raises(AssertionError, match="ones: peer and mmops disagree"):
        measure(ones_against(lambda: lambda: torch.zeros(2)), HOST, 0)


def test_a_peer_that_is_not_installed_gives_no_ratio():
    result = measure(ones_against(lambda: __import__("absent_peer")), HOST, 0)
    assert result.ratio is None and "absent_peer" in result.absent_peers["peer"]


def test_a_model_whose_library_is_not_installed_is_left_out(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["bench", "transformers", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"] == [] and "`pip install transformers`" in printed.err


def test_scratch_counts_temporaries_and_not_results():
    measured = scratch_mb(lambda: torch.ones(20_000_000)[:10_000_000].clone(), HOST)
    if measured is None:
        pytest.skip("this system does not report peak memory")
    assert measured == pytest.approx(80, abs=10)


def test_check_runs_one_dtype_with_the_values_first(capsys):
    assert main(["check", "reference", "flip", "nms", "--device=cpu", "--dtype=Float16", "--verbose"]) == 0
    lines = capsys.readouterr().out.partition("Backend")[0].splitlines()
    assert lines[:2] == [f"passed {op}-reference-cpu-float16-values" for op in ("flip", "nms")]
    assert len(lines) > 2 and all("-float16-" in line for line in lines)
    with pytest.raises(SystemExit, match="2"):
        main(["check", "reference", "nms", "--dtype=float8"])
    assert "--dtype must be one of float32" in capsys.readouterr().err
