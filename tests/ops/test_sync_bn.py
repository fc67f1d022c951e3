import copy
import datetime
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from mmops.ops import SyncBatchNorm

# The batch size and the length of a sample, on each of two ranks.
SPLITS = [
    ((3, 4), (3, 4)),
    ((1, 4), (5, 4)),
    ((2, 3), (3, 7)),
    ((0, 4), (3, 4)),
    ((2, 4), (0, 4)),
    ((0, 4), (0, 4)),
]
CASES = list(itertools.product(["default", "N"], SPLITS))


def batches(split):
    """Return a module's weight and bias, and each rank's input and upstream gradient."""
    torch.manual_seed(0)
    weight, bias = torch.randn(2, 3, dtype=torch.float64)
    pairs = [torch.randn(2, rows, 3, length, dtype=torch.float64) for rows, length in split]
    return weight, bias, [pair[0] + rank for rank, pair in enumerate(pairs)], [pair[1] for pair in pairs]


def step(module, x, grad):
    x = x.detach().requires_grad_()
    y = module(x)
    return y.detach(), torch.autograd.grad(y, [x, *module.parameters()], grad), dict(module.named_buffers())


def run_rank(rank, folder):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    alone = [dist.new_group([member]) for member in range(2)][rank]
    results = {}
    for mode, split, group in [*((*case, None) for case in CASES), ("default", SPLITS[0], alone)]:
        weight, bias, inputs, grads = batches(split)
        module = SyncBatchNorm(3, group=group, stats_mode=mode).double()
        module.weight.data, module.bias.data = weight, bias
        results["alone" if group else (mode, split)] = step(module, inputs[rank], grads[rank])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
    time.sleep(1)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


def expected_steps(mode, split):
    """Autograd through the definition, in one process."""
    weight, bias, inputs, grads = batches(split)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, weight, bias)]
    voters = [(len(x) if mode == "N" else 1, x) for x in inputs if len(x)]
    votes = sum(vote for vote, _ in voters) or 1
    zeros = torch.zeros(3, 1, dtype=torch.float64)
    mean = sum((vote / votes * x.mean((0, 2))[:, None] for vote, x in voters), zeros)
    variance = sum((vote / votes * (x - mean).square().mean((0, 2))[:, None] for vote, x in voters), zeros)
    outputs = [(x - mean) / (variance + 1e-5).sqrt() * weight[:, None] + bias[:, None] for x in inputs]
    *grad_inputs, grad_weight, grad_bias = torch.autograd.grad(outputs, leaves, grads)
    count = sum(rows * length for rows, length in split)
    buffers = {
        "running_mean": 0.1 * mean[:, 0],
        "running_var": 0.9 + 0.1 * variance[:, 0] * count / (count - 1) if count else zeros[:, 0] + 1,
        "num_batches_tracked": torch.tensor(min(count, 1)),
    }
    return [
        (outputs[rank], (grad_inputs[rank], grad_weight / 2, grad_bias / 2), buffers) for rank in range(2)
    ]


def test_two_gloo_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for case in CASES:
        assert_close([rank[case] for rank in ranks], expected_steps(*case), msg=lambda m, c=case: f"{c}: {m}")
    plain = nn.BatchNorm1d(3).double()
    plain.weight.data, plain.bias.data, inputs, grads = batches(SPLITS[0])
    assert_close(ranks[1]["alone"], step(plain, inputs[1], grads[1]))


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5), (2, 3, 4, 5), (2, 3, 2, 3, 4)])
@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}]
)
def test_one_process_is_plain_batch_norm(shape, options):
    torch.manual_seed(0)
    ours = SyncBatchNorm(3, **options).double()
    plain = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)(3, **options).double()
    for training in (True, True, False):
        x, grad = torch.randn(2, *shape[::-1], dtype=torch.float64).permute(0, *range(len(shape), 0, -1))
        expected = step(plain.train(training), x.contiguous(), grad.contiguous())
        assert_close(step(ours.train(training), x, grad), expected)
    ours.reset_parameters()
    plain.reset_parameters()
    assert_close(copy.deepcopy(ours).state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_half_input_gives_the_float32_result_rounded_once(dtype, training):
    x = (torch.randn(4, 3, 8, 8) * 300).to(dtype)
    expected = SyncBatchNorm(3, eps=0.5).train(training)(x.float()).to(dtype)
    assert torch.equal(SyncBatchNorm(3, eps=0.5).to(dtype).train(training)(x), expected)
    with torch.autocast("cpu", dtype):
        assert torch.equal(SyncBatchNorm(3, eps=0.5).train(training)(x), expected)


def test_a_large_mean_does_not_cancel_the_variance():
    module = SyncBatchNorm(1, momentum=1)
    module(torch.tensor([[9999.0], [10001.0]]))
    assert module.running_var.item() == 2


def test_one_value_a_channel_gives_the_bias():
    assert_close(SyncBatchNorm(2)(torch.tensor([[0.25, -0.5]])), torch.zeros(1, 2))


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="stats_mode must be one of 'default', 'N', got 'equal'"):
        SyncBatchNorm(3, stats_mode="equal")
    with pytest.raises(ValueError, match=r"input must have shape \(N, 3, size\), got \(2, 4, 5\)"):
        SyncBatchNorm(3)(torch.zeros(2, 4, 5))
    with pytest.raises(ValueError, match=r"input must have shape \(N, 3\), got \(3,\)"):
        SyncBatchNorm(3)(torch.zeros(3))
