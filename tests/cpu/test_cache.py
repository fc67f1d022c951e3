"""Compiled kernels on disk, in any state and on any host."""

import os
import platform
import shutil
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
from llvmlite import binding

import mmops
from mmops.backends.cpu._runtime import cache, jit, processor
from mmops.backends.cpu._runtime.processor import TARGET, choose, llvm_target

PROGRAM = """
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.scratch import indices
count = kernel(lambda n: len(indices(n)))
assert count(3) == 3
print("loaded" if count.stats.cache_hits else "compiled")
"""
V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
V3 = f"{V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
V4 = f"{V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"

Span, Reversed = namedtuple("Span", "start stop"), namedtuple("Span", "stop start")


@pytest.fixture
def install(tmp_path):
    """A copy of the package with no kernel cache."""
    package = Path(mmops.__file__).parent
    shutil.copytree(package, tmp_path / "mmops", ignore=shutil.ignore_patterns("*.kernel", "*.nbc"))
    return tmp_path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path / "mmops"


def adder(amount):
    return jit.kernel(lambda x: x + amount)


def how(kernel, amount):
    assert kernel(1) == 1 + amount
    return "loaded" if kernel.stats.cache_hits else "compiled"


def test_closures_of_one_name_are_told_apart(folder):
    assert [how(adder(n), n) for n in (1, 2, 1, 2)] == ["compiled", "compiled", "loaded", "loaded"]
    assert {name: len(files) for name, files in cache.contents(folder).items()} == {TARGET.name: 2}


def test_named_tuples_of_one_name_are_told_apart(folder):
    assert [jit.kernel(lambda span: span.start)(kind(1, 2)) for kind in (Span, Reversed)] == [1, 2]


@pytest.mark.parametrize("length", [0, 500])
def test_a_damaged_file_is_replaced(folder, length):
    how(adder(3), 3)
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:length])
    assert [how(adder(3), 3) for _ in range(2)] == ["compiled", "loaded"]


@pytest.mark.parametrize("module", ["mmops_renamed", "mmops"])
def test_a_file_that_names_a_class_which_is_gone_is_replaced(folder, module):
    how(adder(6), 6)
    (file,) = folder.iterdir()
    pickled = f"c{module}\nBox\n.".encode()
    file.write_bytes(cache._digest(pickled) + pickled)
    assert [how(adder(6), 6) for _ in range(2)] == ["compiled", "loaded"]


def test_an_old_edition_goes_when_a_new_one_is_saved(folder):
    how(adder(4), 4)
    (old,) = folder.iterdir()
    os.utime(old, (0, time.time() - 30 * 24 * 3600))
    how(adder(5), 5)
    assert len(list(folder.iterdir())) == 1 and not old.exists()


def test_a_cache_that_is_filled_at_once_then_moved_then_outdated(install, in_new_process):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: in_new_process(PROGRAM, install, NUMBA_CACHE_DIR=None), range(2)))
    assert len(list(install.rglob("*.kernel"))) == 1
    moved = install / "moved"
    moved.mkdir()
    (install / "mmops").rename(moved / "mmops")
    runtime = moved / "mmops/backends/cpu/_runtime"
    (runtime / "pages.py").write_text("Unrelated to the kernel.")
    assert in_new_process(PROGRAM, moved, NUMBA_CACHE_DIR=None) == "loaded"
    (runtime / "scratch.py").write_text(
        (runtime / "scratch.py").read_text().replace("size), 64)", "size), 128)")
    )
    assert in_new_process(PROGRAM, moved, NUMBA_CACHE_DIR=None) == "compiled"


def test_a_read_only_install_caches_for_the_user_or_not_at_all(tmp_path, monkeypatch):
    blocked, users = tmp_path / "blocked", tmp_path / "user"
    blocked.touch()  # A file in the folder's place blocks root too, which permissions do not.
    monkeypatch.setattr(cache, "folders", lambda: [blocked / "own", users])
    assert [how(adder(6), 6) for _ in range(2)] == ["compiled", "loaded"]
    monkeypatch.setattr(cache, "folders", lambda: [blocked / "own", blocked / "user"])
    assert [how(adder(6), 6) for _ in range(2)] == ["compiled", "compiled"]


def test_the_folders(monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    own, users = cache.folders()
    assert own == Path(mmops.__file__).parent / "backends/cpu/__pycache__" and "mmops" in users.parts
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert cache.folders() == [users]


@pytest.mark.parametrize(
    ("machine", "cpu", "features", "name"),
    [
        ("x86_64", "generic", "", "x86-64"),
        ("x86_64", "sandybridge", f"{V2},+avx,+xsave,-avx2", "x86-64-v2"),
        ("x86_64", "znver2", f"{V3},+sse4a,+sha", "x86-64-v3"),
        ("AMD64", "broadwell", f"{V3},+adx,-avx512f", "x86-64-v3"),
        ("x86_64", "knl", f"{V3},+avx512f,+avx512cd", "x86-64-v3"),
        ("x86_64", "cascadelake", f"{V4},+avx512vnni", "x86-64-v4"),
        ("x86_64", "znver4", f"{V4},+avx512vbmi", "x86-64-v4+vbmi"),
        ("x86_64", "x86-64-v3", f"{V4},+avx512vbmi", "x86-64-v3"),
        ("x86_64", "x86-64-v4", V3, "x86-64-v3"),
        ("aarch64", "neoverse-v1", "+neon,+sve", "aarch64"),
    ],
)
def test_the_instruction_set_of_a_processor(machine, cpu, features, name):
    chosen = choose(machine, cpu, features)
    assert chosen.name == name and all(f"+{each}" in features.split(",") for each in chosen.features)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not binding.get_host_cpu_features().get("avx2"),
    reason="plays hosts with AVX2",
)
def test_a_cache_serves_another_model_but_not_a_lesser_instruction_set(tmp_path, in_new_process):
    def on(cpu, features):
        return in_new_process(
            PROGRAM, NUMBA_CACHE_DIR=tmp_path, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features
        )

    hosts = [("haswell", V3), ("znver2", f"{V3},+adx"), ("nehalem", V2)]
    assert [on(*host) for host in hosts] == ["compiled", "loaded", "compiled"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("features", "newest"),
    [(V2, []), (V3, ["ymm"]), (V4, ["zmm"]), (f"{V4},+avx512vbmi", ["vpermb"])],
)
def test_code_that_is_tuned_for_a_newer_model_keeps_to_its_level(features, newest, monkeypatch):
    monkeypatch.setattr(numba.config, "CPU_NAME", "icelake-server")
    monkeypatch.setattr(processor, "TARGET", choose("x86_64", "icelake-server", features))
    cpu, switches = llvm_target()
    lanes = ", ".join(f"i32 {lane * 37 % 64}" for lane in range(64))
    module = binding.parse_assembly(f"""
        define <64 x i8> @shuffle(<64 x i8> %bytes) {{
          %moved = shufflevector <64 x i8> %bytes, <64 x i8> undef, <64 x i32> <{lanes}>
          ret <64 x i8> %moved
        }}""")
    machine = binding.Target.from_default_triple().create_target_machine(cpu=cpu, features=switches)
    assembly = machine.emit_assembly(module)
    assert [each for each in ("ymm", "zmm", "vpermb") if each in assembly][-1:] == newest


def test_kernels_are_compiled_for_the_instruction_set_and_the_users_own_for_the_host(folder):
    own, ours = numba.njit(lambda x: x + 7), adder(7)
    assert own(1) == ours(1)
    (_, own_cpu, _), (_, cpu, features) = (
        each.overloads[each.signatures[0]].library.codegen.magic_tuple() for each in (own, ours)
    )
    assert (cpu, features) == llvm_target()
    assert {each[1:] for each in features.split(",") if each.startswith("+")} == set(TARGET.features)
    assert own_cpu == (numba.config.CPU_NAME or binding.get_host_cpu_name())
