"""`mmops warm` leaves nothing to compile."""

import pytest

from mmops.backends.cpu._runtime import cache, numba_private
from mmops.backends.cpu._runtime.processor import TARGET
from mmops.cli import main

# A kernel asks the cache for each new set of argument types, whether or not a file is there. So this sees
# what warming has missed even where other tests have filled the cache.
AFTER_WARMING = """
import torch, mmops
from mmops.backends.cpu._runtime.cache import KernelCache
from mmops.bench.workload import Setup, find_workloads
from mmops.cli import main
from mmops.testing import calls
from mmops.testing.exercise import dtypes_for
from mmops.testing.sample import Make, inputs_of

workloads = find_workloads([], "cpu")
in_half = {each.name.partition("/")[0] for each in workloads if "bfloat16" in each.name}
torch.set_num_threads(1)
assert main(["warm", "--jobs", "1"]) == main(["warm", "--jobs", "1", "--dtype", "bfloat16", *in_half]) == 0
torch.set_num_threads(2)

def load_overload(self, signature, context, load=KernelCache.load_overload):
    print(f"MISSED by {running}: {self._function.__module__}.{self._function.__qualname__}{signature}")
    return load(self, signature, context)

KernelCache.load_overload = load_overload
for name in filter(mmops._core.registry.get_backend("cpu").find_kernel, mmops.list_ops()):
    for dtype in dtypes_for(name, [torch.float32]):
        for running, sample in inputs_of(name).build_samples(Make("cpu", dtype)).items():
            if not sample.host_raises:
                calls.run(mmops._core.registry.get_op(name), "cpu", sample, calls.with_gaps)
for workload in workloads:
    running = workload.name
    workload.build(Setup(torch.device("cpu"))).ours()
print("ran", len(workloads))
"""


def test_no_sample_or_benchmark_compiles_afterwards(in_new_process):
    *lines, last = in_new_process(AFTER_WARMING).splitlines()
    assert [line for line in lines if line.startswith("MISSED")] == [] and last.startswith("ran ")


def test_several_processes_fill_a_cache_that_info_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert main(["warm", "nms_match", "--dtype", "float32", "--dtype", "float64", "--jobs", "2"]) == 0
    count = len(cache.contents(tmp_path / "mmops")[TARGET.name])
    assert count >= 2 and f"{tmp_path / 'mmops'}: {count} for {TARGET.name} (" in capsys.readouterr().out
    assert main(["info"]) == 0
    assert f"{tmp_path / 'mmops'}: {count} for {TARGET.name} (" in capsys.readouterr().out


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["warm", *arguments])
    return capsys.readouterr().err


def test_an_unknown_op_or_dtype_is_refused(capsys):
    assert "roi_allign" in refusal(capsys, "roi_allign")
    assert "bfloat16" in refusal(capsys, "--dtype", "int8")


def test_it_refuses_where_nothing_would_be_kept(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert "can't write to" in refusal(capsys)
    monkeypatch.setattr(numba_private, "WHY_PLAIN_JIT", "numba lacks a name")
    assert "numba lacks a name" in refusal(capsys)
