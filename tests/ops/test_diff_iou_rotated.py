import functools

import pytest
import torch

import mmops
from mmops.ops import diff_iou_rotated_2d, diff_iou_rotated_3d
from mmops.testing import assert_close, devices
from tests.ops import polygons

both_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def with_gradients(op, first, second, backend="cpu"):
    inputs = [each.detach()[None].requires_grad_() for each in (first, second)]
    with mmops.use_backend(backend):
        iou = op(*inputs)
    return iou[0].detach(), torch.cat(torch.autograd.grad(iou.sum(), inputs), dim=2)[0]


def upright(boxes, z, length):
    columns = [*boxes[:, :2].T, z, *boxes[:, 2:4].T, length, boxes[:, 4]]
    return torch.stack([torch.as_tensor(each).to(boxes.dtype).expand(len(boxes)) for each in columns], dim=1)


def solids(count, dtype=torch.float64):
    heights = torch.rand(2, 2, count, generator=torch.Generator().manual_seed(0))
    return [
        upright(boxes, 9 * z, 1 + 9 * length)
        for boxes, (z, length) in zip(polygons.draw("anywhere", count, dtype), heights, strict=True)
    ]


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equals_shapely_with_finite_gradients_on_the_hard_cases(backend, dtype):
    first, second = polygons.draw_all(100, dtype)
    expected = polygons.shapely_overlaps(first, second)
    flat = with_gradients(diff_iou_rotated_2d, first, second, backend)
    solid = with_gradients(diff_iou_rotated_3d, upright(first, 1e5, 2), upright(second, 1e5, 2), backend)
    for iou, gradients in (flat, solid):
        torch.testing.assert_close(iou.double(), expected, rtol=0, atol=1e-4)
        assert gradients.isfinite().all() and iou.min() >= 0 and iou.max() <= 1


@both_backends
@pytest.mark.parametrize("kind", polygons.KINDS)
def test_gradcheck_on_the_hard_cases(backend, kind):
    """The IoU has a kink where sides coincide, so the second box steps just off it.

    The variables are motions in units of the thinnest side, which finite differences can resolve.
    """
    first, second = polygons.draw(kind, 12, torch.float64)
    sizes = torch.cat([first[:, 2:4], second[:, 2:4]], dim=1)
    thinnest, longest = sizes.amin(1, keepdim=True), sizes.amax(1, keepdim=True)
    unit = torch.cat([thinnest.expand(-1, 4), thinnest / longest], dim=1)
    motions = 0.05 * torch.randn(2, 12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def iou(motions):
        return diff_iou_rotated_2d((first + unit * motions[0])[None], (second + unit * motions[1])[None])

    with mmops.use_backend(backend):
        # Pairs are independent, so ten variables that move them all check every derivative.
        shared = torch.zeros(2, 1, 5, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(lambda step: iou(motions + step), shared, eps=1e-4, atol=1e-4)


@both_backends
def test_gradient_at_a_kink_is_the_mean_of_both_sides(backend):
    first, second = polygons.draw("identical", 50)
    assert with_gradients(diff_iou_rotated_2d, first, second, backend)[1].abs().max() < 1e-9
    solid = upright(first.double(), 3, 2)
    assert with_gradients(diff_iou_rotated_3d, solid, solid, backend)[1].abs().max() < 1e-9
    touching = torch.tensor([[0.0, 0, 2, 2, 0]]), torch.tensor([[2.0, 0, 2, 2, 0]])
    assert with_gradients(diff_iou_rotated_2d, *touching, backend)[1][0, 0] == 1 / 8


def test_cpu_gradients_equal_the_references(monkeypatch):
    monkeypatch.setattr("mmops.backends.cpu.diff_iou_rotated.BLOCK", 600)
    first, second = polygons.draw_all(100)
    hostile = [
        polygons.with_hostile_values(each, seed) for seed, each in enumerate(polygons.draw("anywhere", 300))
    ]
    for pair in ((first, second), hostile):
        ours, expected = (
            with_gradients(diff_iou_rotated_2d, *pair, name)[1] for name in ("cpu", "reference")
        )
        scale = expected.abs().amax(1, keepdim=True).nan_to_num(1) + 1e-6
        torch.testing.assert_close(ours / scale, expected / scale, rtol=0, atol=1e-4, equal_nan=True)


def test_gradient_descent_finds_the_target():
    target = torch.tensor([[[10, 20, 30, 8, 0.6]]])
    box = torch.tensor([[[14, 17, 20, 14, 0.1]]], requires_grad=True)
    optimizer = torch.optim.Rprop([box], lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        (1 - diff_iou_rotated_2d(box, target)).sum().backward()
        optimizer.step()
    assert diff_iou_rotated_2d(box, target) > 0.98


@pytest.mark.parametrize("device", devices(), ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_3d_equals_shapely_times_the_shared_height(device, dtype):
    first, second = solids(100, dtype)
    one, other = first.double(), second.double()
    footprints = [each[:, [0, 1, 3, 4, 6]] for each in (one, other)]
    area = polygons.shapely_overlaps(*footprints, "iof") * one[:, 3] * one[:, 4]
    top = torch.minimum(one[:, 2] + one[:, 5] / 2, other[:, 2] + other[:, 5] / 2)
    shared = area * (top - torch.maximum(one[:, 2] - one[:, 5] / 2, other[:, 2] - other[:, 5] / 2)).clamp(
        min=0
    )
    result = diff_iou_rotated_3d(first[None].to(device), second[None].to(device))[0]
    assert result.dtype == dtype
    assert_close(result, shared / (one[:, 3:6].prod(1) + other[:, 3:6].prod(1) - shared), check_dtype=False)


def test_3d_gradcheck():
    assert torch.autograd.gradcheck(diff_iou_rotated_3d, [each[None].requires_grad_() for each in solids(8)])


def test_3d_bad_values_stay_in_their_pair():
    first, second = (
        polygons.with_hostile_values(each, seed) for seed, each in enumerate(solids(500, torch.float32))
    )
    iou, gradients = with_gradients(diff_iou_rotated_3d, first, second)
    finite = torch.cat([first, second], dim=1).isfinite().all(1)
    assert torch.equal(iou.isnan(), ~finite)
    assert iou[finite].min() >= 0 and iou[finite].max() <= 1 and gradients[finite].isfinite().all()
    no_volume = (first[:, 3] * first[:, 4] <= 0) | (first[:, 5] <= 0)
    assert (iou[finite & no_volume] == 0).all()


def test_3d_shapes():
    boxes = torch.ones(2, 0, 7, requires_grad=True)
    result = diff_iou_rotated_3d(boxes, boxes)
    assert result.shape == (2, 0) and torch.autograd.grad(result.sum(), boxes)[0].shape == (2, 0, 7)
    with pytest.raises(ValueError, match=r"box3d1 must have shape \(B, N, 7\), got \(1, 3, 5\)"):
        diff_iou_rotated_3d(torch.ones(1, 3, 5), torch.ones(1, 3, 5))


def test_3d_compiles_whole():
    compiled = torch.compile(diff_iou_rotated_3d, fullgraph=True, dynamic=True, backend="eager")
    run = functools.partial(with_gradients, first=solids(9)[0], second=solids(9)[1])
    assert_close(run(compiled), run(diff_iou_rotated_3d))
