"""Every Triton kernel, assembled for sm_80 and sm_90."""

import importlib
import pkgutil
import re

import pytest

from tests.cuda.kernels import triton_ops  # isort: skip  # Skips this module where Triton is absent.

import triton

from mmops.backends import cuda
from mmops.backends.cuda._runtime.launch import Launcher
from tests.cuda.compiler import ARCHITECTURES, main_variants, resources, sample_variants

pytestmark = pytest.mark.skipif(cuda.INTERPRETED, reason="TRITON_INTERPRET replaces the compiler")

# The least that any GPU since sm_80 gives a block.
_SHARED_BYTES = 99 * 1024


def _first_of_each(variants, *kinds):
    """Return the variants that are the first of their kernel in any of these respects."""
    firsts = {}
    for variant in variants:
        for kind in kinds:
            firsts.setdefault((variant.function, kind, getattr(variant, kind)), variant)
    return list(dict.fromkeys(firsts.values()))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("op", triton_ops())
def test_compiles_without_spills(op, architecture):
    """Each kernel in float32 and a half type, at the benchmarks' sizes where they reach it.

    For sm_80 each path too, since the conformance suite has compiled those as far as PTX.
    """
    left_out, respects = (
        ("*fp16", ["precision"]) if architecture == 90 else ("*bf16", ["precision", "switches"])
    )
    variants = _first_of_each(main_variants(op) + sample_variants(op), *respects)
    if not variants:
        pytest.skip(f"{op} launches no Triton kernel")
    for variant in variants:
        is_first = variant is next(each for each in variants if each.function is variant.function)
        if not is_first and variant.precision & {left_out, "*fp64"}:
            continue
        compiled = variant.compile(architecture)
        used = resources(compiled)
        print(f"{variant}: {used}, {compiled.metadata.shared} bytes shared")
        assert compiled.metadata.shared <= _SHARED_BYTES, str(variant)
        # CUDA's sine and cosine declare arrays on the stack, for huge angles.
        arrays = re.findall(r"\.local .*\[(\d+)\]", compiled.asm["ptx"])
        allowed = sum(-(-int(size) // 8) * 8 for size in arrays)
        assert used["STACK"] + used["LOCAL"] <= allowed, f"{variant} spills: {used}"


def test_no_kernel_escapes():
    names = [each.name for each in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    members = [each for name in names for each in vars(importlib.import_module(name)).values()]
    functions = [each.jitted if isinstance(each, Launcher) else each for each in members]
    unreached = {each.fn for each in functions if isinstance(each, triton.JITFunction)}
    variants = [each for op in triton_ops() for each in main_variants(op) + sample_variants(op)]
    reached = [each.function for each in variants]
    reached += [value for each in variants for value in each.constants.values()]
    while reached:
        function = reached.pop()
        if isinstance(function, triton.JITFunction) and function.fn in unreached:
            unreached.remove(function.fn)
            mentioned = function.fn.__code__.co_names
            scopes = [function.fn.__globals__]
            scopes += [vars(scopes[0][name]) for name in mentioned if type(scopes[0].get(name)) is type(cuda)]
            reached += [scope.get(name) for scope in scopes for name in mentioned]
    assert not unreached, f"no sample or benchmark reaches {sorted(each.__name__ for each in unreached)}"
