"""The emulator against torch, on small kernels that each use a part of Triton's language."""

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.device import on_cuda

triton = pytest.importorskip("triton", reason="triton is not installed")
tl = triton.language


@triton.jit
def _matmul(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    width = tl.num_programs(1) * N
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, depth, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, 0)
        right = tl.load(b + k[:, None] * width + columns[None, :], k[:, None] < depth, 0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(c + rows[:, None] * width + columns[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "sum_dtype", "precision", "instructions"),
    [
        (torch.float16, torch.float32, "ieee", ["m16n8k16.row.col.f32.f16", "ldmatrix", "cp.async"]),
        (torch.float16, torch.float16, "ieee", ["m16n8k16.row.col.f16.f16"]),
        (torch.bfloat16, torch.float32, "ieee", ["m16n8k16.row.col.f32.bf16"]),
        (torch.float32, torch.float32, "tf32", ["m16n8k8.row.col.f32.tf32"]),
        (torch.float32, torch.float32, "ieee", ["fma.rn.f32"]),
    ],
)
@on_cuda
def test_dot_is_matmul(device, dtype, sum_dtype, precision, instructions):
    """Small integers, whose products and sums every type holds exactly. The last step is half masked."""
    a, b = (torch.randint(-4, 5, shape, device=device).to(dtype) for shape in [(64, 112), (112, 96)])
    c = torch.empty(64, 96, dtype=sum_dtype, device=device)
    compiled = _matmul[(2, 3)](a, b, c, 112, 32, 32, precision)
    assert torch.equal(c.double(), a.double() @ b.double())
    assert device.type == "cuda" or all(each in compiled.asm["ptx"] for each in instructions)


@on_cuda
def test_tf32_loses_bits_that_three_products_keep(device):
    a, b, c = (torch.randn(shape, device=device) for shape in [(64, 112), (112, 96), (64, 96)])
    errors = {}
    for precision in ("tf32", "tf32x3"):
        _matmul[(2, 3)](a, b, c, 112, 32, 32, precision)
        errors[precision] = (c - a.double() @ b.double()).abs().max()
    assert errors["tf32x3"] < 1e-4 < errors["tf32"] < 0.1


@triton.jit
def _across_lanes(source, results, N: tl.constexpr):
    at = tl.arange(0, N)
    values = tl.load(source + at)
    tl.store(results + at, tl.sort(values))
    tl.store(results + N + at, tl.cumsum(values, 0))
    tl.store(results + 2 * N + at, tl.cumsum(values, 0, reverse=True))
    tl.store(results + 3 * N, tl.sum(values, 0))
    tl.store(results + 3 * N + 1, tl.min(values, 0))
    tl.store(results + 3 * N + 2, tl.max(values, 0))
    tl.store(results + 3 * N + 3, tl.argmax(values, 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@on_cuda
def test_sorts_scans_and_reductions(device, dtype):
    values = torch.randint(-999, 999, (128,), device=device).to(dtype)
    results = values.new_empty(3 * 128 + 4)
    _across_lanes[(1,)](values, results, 128, num_warps=2)
    scalars = torch.stack([values.sum(), values.min(), values.max(), values.argmax()])
    scans = [values.cumsum(0), values.flip(0).cumsum(0).flip(0)]
    assert results.tolist() == torch.cat([values.sort().values, *scans, scalars]).tolist()


@triton.jit
def _scatter(values, slots, results):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    value, slot = tl.load(values + at), tl.load(slots + at)
    tl.atomic_add(results + slot, value)
    if value.dtype.primitive_bitwidth > 16:
        tl.atomic_min(results + 8 + slot, value)
        tl.atomic_max(results + 16 + slot, value)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16, torch.float32, torch.float64])
@on_cuda
def test_atomic_reductions(device, dtype):
    values, slots = (
        torch.randint(-9, 9, (256,), device=device).to(dtype),
        torch.randint(8, (256,), device=device),
    )
    results = values.new_zeros(3, 8)
    _scatter[(2,)](values, slots, results)
    for result, reduce in zip(
        results, ["sum"] if dtype.itemsize == 2 else ["sum", "amin", "amax"], strict=False
    ):
        assert torch.equal(result, values.new_zeros(8).scatter_reduce(0, slots, values, reduce))


@triton.jit
def _insert(keys, table, latest, replaced):
    """A hash table with linear probing, and a chain of exchanges."""
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    key = tl.load(keys + at)
    slot = key % 256
    remaining = 64
    while remaining > 0:
        found = tl.atomic_cas(table + slot, tl.zeros_like(key), key)
        pending = (found != 0) & (found != key)
        slot = tl.where(pending, (slot + 1) % 256, slot)
        remaining = tl.sum(pending.to(tl.int32), 0)
    tl.store(replaced + at, tl.atomic_xchg(latest + at * 0, key))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@on_cuda
def test_compare_and_swap_and_exchange(device, dtype):
    keys = torch.randint(1, 60, (128,), dtype=dtype, device=device) * 64
    table, latest, replaced = keys.new_zeros(256), keys.new_zeros(1), torch.empty_like(keys)
    _insert[(2,)](keys, table, latest, replaced, num_warps=2)
    assert sorted(table[table > 0].tolist()) == keys.unique().tolist()
    assert sorted([*replaced.tolist(), latest.item()]) == sorted([0, *keys.tolist()])


@triton.jit
def _functions(source, results, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(source + at)
    values = tl.sin(x), tl.cos(x), tl.exp(-x), tl.log(x), tl.sqrt(x), tl.floor(x), tl.erf(x), 1 / x
    for row in tl.static_range(8):
        tl.store(results + row * N + at, values[row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@on_cuda
def test_library_functions(device, dtype):
    """Only some lanes hold a huge angle, and so branch into the slow reduction."""
    x = (10 ** torch.linspace(-3, 15, 64, device=device))[torch.randperm(64)].to(dtype)
    results = x.new_empty(8, 64)
    _functions[(1,)](x, results, 64, num_warps=2)
    expected = x.sin(), x.cos(), (-x).exp(), x.log(), x.sqrt(), x.floor(), x.erf(), 1 / x
    assert_close(
        results, torch.stack(expected), rtol=16 * torch.finfo(dtype).eps, atol=1e-8 * (dtype.itemsize == 4)
    )


@triton.jit
def _arithmetic(first, second, results, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(first + at), tl.load(second + at)
    if a.dtype.is_floating():
        values = a + b, a * b, tl.maximum(a, b), tl.abs(a), a < b, a.to(tl.int32), -a
    else:
        values = a - b, a * b, tl.minimum(a, b), a // b, a % b, a >> (b & 7), a.to(tl.float32) > 0
    for row in tl.static_range(7):
        tl.store(results + row * N + at, values[row])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int64])
@on_cuda
def test_arithmetic_of_narrow_and_wide_types(device, dtype):
    if dtype.is_floating_point:
        a, b = (torch.randn(2, 256, device=device) * 30).to(dtype)
        expected = a + b, a * b, a.maximum(b), a.abs(), a < b, a.int(), -a
    else:
        a, b = torch.randint(
            -torch.iinfo(dtype).max, torch.iinfo(dtype).max, (2, 256), dtype=dtype, device=device
        )
        b = b >> torch.randint_like(b, 8 * dtype.itemsize) | 1
        expected = a - b, a * b, a.minimum(b), a.div(b, rounding_mode="trunc"), a.fmod(b), a >> (b & 7), a > 0
    results = a.new_empty(7, 256)
    _arithmetic[(1,)](a, b, results, 256, num_warps=1)
    assert_close(results, torch.stack([each.to(dtype) for each in expected]), rtol=0, atol=0)
