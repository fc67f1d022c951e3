"""The backend under Numba's switches, and under a Numba that has renamed a private name."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from mmops.backends import cpu
from mmops.backends.cpu._runtime import numba_private
from mmops.backends.cpu._runtime.numba_private import FOR_COMPILER, FOR_INTRINSICS, why_missing

# Each sample of the ops, with its gradients, against `reference`.
CHECK = """
from mmops.testing.conformance import cases
chosen = [case for case in cases(["cpu"], {ops}, "cpu") if "{dtype}" in str(case) and "values" in str(case)]
for case in chosen:
    case.run()
print(len(chosen))
"""
STATUS = """
import warnings, torch, mmops
(backend,) = (each for each in mmops.list_backends() if each.name == "cpu")
warnings.simplefilter("ignore", mmops.FallbackWarning)
boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2]])
print(round(mmops.ops.bbox_overlaps(boxes[:1], boxes[1:]).item(), 3), backend.why_unavailable())
"""


def test_this_numba_has_every_name():
    assert numba_private.WHY_UNAVAILABLE is None and numba_private.WHY_PLAIN_JIT is None


def test_every_emitter_in_use_is_probed():
    sources = "".join(file.read_text("utf-8") for file in Path(cpu.__file__).parent.rglob("*.py"))
    used = re.findall(r"\b(?:cgutils|context)(?:\.\w+)*\.(\w+)", sources)
    probed = {re.split("[.:]", name)[-1] for name in (*FOR_INTRINSICS, *FOR_COMPILER)}
    assert used and set(used) - probed == set(), "add these to numba_private.FOR_INTRINSICS"


@pytest.mark.parametrize("name", [*FOR_INTRINSICS, *FOR_COMPILER])
def test_each_name_is_missed(name, monkeypatch):
    path, _, attribute = name.replace(":", ":.").rpartition(".")
    owner = pkgutil.resolve_name(path.replace(":.", ":"))
    for holder in (owner, *inspect.getmro(owner if isinstance(owner, type) else type(owner))):
        if attribute in vars(holder):
            monkeypatch.delattr(holder, attribute)
    assert why_missing([name]).endswith(f"lacks {name.replace(':', '.')}")


def test_without_a_name_of_the_compiler_plain_jit_serves(in_new_process, tmp_path):
    program = "from numba.misc import appdirs; del appdirs.user_cache_dir\n"
    program += CHECK.format(ops=["bbox_overlaps"], dtype="float32")
    assert in_new_process(program, NUMBA_CACHE_DIR=tmp_path) == "1"
    assert not any(tmp_path.iterdir())


def test_without_a_name_of_the_intrinsics_the_backend_says_so(in_new_process):
    printed = in_new_process(f"from numba.core import cgutils; del cgutils.raw_memcpy\n{STATUS}")
    assert printed.startswith("0.333 numba ") and printed.endswith("lacks numba.core.cgutils.raw_memcpy")


def test_with_jit_disabled_the_backend_says_so(in_new_process):
    assert in_new_process(STATUS, NUMBA_DISABLE_JIT=1) == "0.333 NUMBA_DISABLE_JIT is set"


def test_float16_on_a_generic_processor(in_new_process):
    program = """
import torch, mmops
input, rois = torch.arange(4.0).view(1, 1, 2, 2).half(), torch.tensor([[0.0, 0, 0, 2, 2]])
with mmops.use_backend("cpu"):
    print(mmops.ops.roi_align(input, rois, 1).item())
"""
    assert in_new_process(program, NUMBA_CPU_NAME="generic") == "1.5"
