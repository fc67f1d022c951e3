"""The emulator fails on planted faults, and passes the same kernels without them."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.cuda.device import on_cuda, without_gpu
from tests.cuda.emulator.test_instructions import _matmul

triton = pytest.importorskip("triton", reason="triton is not installed")
tl = triton.language

pytestmark = without_gpu


@triton.jit(do_not_specialize=["step"])
def _copy(source, target, step):
    at = tl.arange(0, 32)
    tl.store(target + tl.program_id(0) * step + at, tl.load(source + tl.program_id(0) * 32 + at))


@on_cuda
def test_an_access_out_of_bounds(device):
    source, target = torch.arange(64.0), torch.zeros(64)
    _copy[(2,)](source, target, 32)
    assert torch.equal(source, target)
    with pytest.raises(
        RuntimeError, match=r"_copy: a 4-byte load reaches outside .*test_faults.py:\d+, program 1"
    ):
        _copy[(2,)](source[:63], target, 32)
    with pytest.raises(RuntimeError, match="store reaches outside the kernel's tensors"):
        _copy[(2,)](source, target[:63], 32)


@on_cuda
def test_a_race_between_programs(device):
    _copy[(2,)](torch.ones(64), torch.zeros(64), 31)  # Both store the same value.
    with pytest.raises(RuntimeError, match="race on target: store after another program's store"):
        _copy[(2,)](torch.arange(64.0), torch.zeros(64), 31)


@triton.jit
def _store_in_one_place(source, target):
    at = tl.arange(0, 32)
    tl.store(target + at // 32, tl.load(source + at))


@on_cuda
def test_a_race_between_lanes(device):
    _store_in_one_place[(1,)](torch.ones(32), torch.zeros(1), num_warps=1)
    with pytest.raises(RuntimeError, match="two lanes store different values"):
        _store_in_one_place[(1,)](torch.arange(32.0), torch.zeros(1), num_warps=1)


@triton.jit
def _count(total, seen, VOLATILE: tl.constexpr):
    tl.atomic_add(total, 1)
    tl.store(seen + tl.program_id(0), tl.load(total, volatile=VOLATILE))


@on_cuda
def test_a_plain_load_beside_atomics(device):
    seen = torch.zeros(2)
    _count[(2,)](torch.zeros(1), seen, True, num_warps=1)
    assert sorted(seen.tolist()) == [1, 2]
    with pytest.raises(RuntimeError, match="race on total: atomic after another program's load"):
        _count[(2,)](torch.zeros(1), seen, False, num_warps=1)


@triton.jit
def _reverse(values, BARRIER: tl.constexpr):
    at = tl.arange(0, 64)
    reversed = tl.load(values + 63 - at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + at, reversed)


@on_cuda
def test_a_race_between_warps(device):
    values = torch.arange(64)
    _reverse[(1,)](values, True, num_warps=2)
    assert values.tolist() == list(range(63, -1, -1))
    with pytest.raises(RuntimeError, match="race on values: load after another warp's store"):
        _reverse[(1,)](values, False, num_warps=2)


@triton.jit
def _assembly(values, PTX: tl.constexpr):
    """Run `PTX` with each thread's value in $1. It sets $0."""
    at = values + tl.arange(0, 64)
    tl.store(at, tl.inline_asm_elementwise(PTX, "=r,r", [tl.load(at)], tl.int32, is_pure=False, pack=1))


def run_assembly(ptx, values):
    _assembly[(1,)](torch.tensor(values, dtype=torch.int32), f"{{ {ptx} mov.b32 $0, $1; }}", num_warps=2)


@on_cuda
def test_a_divergent_barrier(device):
    ptx = ".reg .pred skip; setp.eq.s32 skip, $1, 0; @skip bra PAST; bar.sync 0; PAST:"
    run_assembly(ptx, [1] * 64)
    with pytest.raises(RuntimeError, match="divergent barrier: only some lanes"):
        run_assembly(ptx, [0] + [1] * 63)
    with pytest.raises(RuntimeError, match="divergent barrier: the warps"):
        run_assembly(ptx, [0] * 32 + [1] * 32)


@contextlib.contextmanager
def without(instruction, compiled):
    """Take an instruction out of what Triton has compiled."""
    assert instruction in compiled.asm["ptx"]
    faulty = compiled.asm["ptx"].replace(instruction, f"// {instruction}").encode()
    loaded = triton.runtime.driver.active.utils.load_binary(
        compiled.name, faulty, compiled.metadata.shared, 0
    )
    with mock.patch.object(compiled, "function", loaded[1]):
        yield


@on_cuda
def test_a_copy_that_is_not_waited_for_never_arrives(device):
    a, b, c = torch.ones(64, 112).half(), torch.ones(112, 96).half(), torch.empty(64, 96)
    with without("cp.async.wait_group", _matmul[(2, 3)](a, b, c, 112, 32, 32, "ieee")):
        assert (c == 112).all()
        _matmul[(2, 3)](a, b, c, 112, 32, 32, "ieee")
    assert c.isnan().all()


@triton.jit
def _transpose(source, target):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(target + at, tl.trans(tl.load(source + at)))


@on_cuda
def test_a_race_in_shared_memory(device):
    """Triton's own barriers are taken out of a transpose."""
    source, target = torch.randn(32, 32), torch.empty(32, 32)
    compiled = _transpose[(1,)](source, target)
    assert torch.equal(target, source.T)
    with without("bar.sync", compiled), pytest.raises(RuntimeError, match="race on shared memory"):
        _transpose[(1,)](source, target)


@triton.jit
def _copy_as_if_aligned(source, target, shift):
    at = tl.arange(0, 128)
    tl.store(target + at, tl.load(source + tl.multiple_of(shift + at, 16)))


@on_cuda
def test_a_misaligned_vector(device):
    _copy_as_if_aligned[(1,)](torch.ones(256), torch.ones(128), 4, num_warps=1)
    with pytest.raises(RuntimeError, match="a 16-byte load is misaligned"):
        _copy_as_if_aligned[(1,)](torch.ones(256), torch.ones(128), 3, num_warps=1)


@on_cuda
def test_an_instruction_that_the_table_lacks_is_named(device):
    with pytest.raises(RuntimeError, match=r"table of instructions lacks sad\.u32"):
        run_assembly("sad.u32 $0, $1, $1, $1;", [0] * 64)


@on_cuda
def test_counts(device):
    from tests.cuda.emulator import counted

    with counted() as counts:
        _copy[(2,)](torch.ones(64), torch.ones(65), 33, num_warps=1)
    assert (counts.launches, counts.programs, counts.load_requests) == (1, 2, 2)
    assert (counts.load_sectors, counts.store_sectors, counts.atomic_sectors) == (8, 9, 0)
