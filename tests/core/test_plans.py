"""A signature is checked and routed once, and whatever should change its route still does."""

from unittest import mock

import pytest
import torch

import mmops
from mmops._core import plans, registry
from mmops.ops import batched_nms, nms, roi_align
from mmops.testing import temporary_backend

MAPS, ROIS = torch.ones(1, 2, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])


def pool(maps=MAPS, rois=ROIS, size=2):
    return roi_align(maps, rois, size)


def filling(value, priority, **declared):
    backend = mmops.Backend(f"fills{value}", "cpu", priority=priority)
    backend.kernel("roi_align", **declared)(lambda maps, rois, *_: maps.new_full((len(rois), 2, 2, 2), value))
    return backend


@pytest.fixture
def check():
    op = registry.get_op("roi_align")
    pool()
    registry.routes.clear()
    with mock.patch.object(op, "check", wraps=op.check) as check:
        yield check


def test_a_signature_is_checked_once_on_either_path(check):
    with torch.autograd.profiler.profile():
        pool()
    pool()
    pool(MAPS.clone().requires_grad_())
    assert check.call_count == 1
    pool(size=3)
    pool(rois=ROIS.repeat(2, 1))
    assert check.call_count == 3


@pytest.mark.parametrize(
    ("rois", "message"),
    [
        (ROIS[:, :4], "rois must have shape"),
        (ROIS.long(), "rois must have one of the dtypes"),
        (ROIS.to_sparse(), "rois must be a dense tensor"),
        (ROIS.to("meta"), "rois must be on device cpu"),
        (ROIS + 1, "batch index 1"),
    ],
)
def test_a_call_that_passed_lets_no_wrong_one_through(rois, message):
    pool()
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            pool(rois=rois)


def test_autocast_does_not_make_a_wrong_dtype_right():
    with torch.autocast("cpu"), pytest.raises(TypeError, match="input must have one of the dtypes"):
        mmops.ops.sigmoid_focal_loss(torch.ones(2, 3, dtype=torch.int64), torch.zeros(2, dtype=torch.int64))


def test_each_memory_format_and_dtype_gets_its_own_conversions():
    maps = torch.randn(1, 2, 4, 4)
    forms = [maps, maps.contiguous(memory_format=torch.channels_last), maps.mT.contiguous().mT, maps.double()]
    for form in forms * 2:
        pooled = pool(form)
        torch.testing.assert_close(pooled, pool(maps).to(form.dtype), rtol=1e-5, atol=1e-5)
        assert pooled.is_contiguous() == (form is not forms[1])


def test_registering_and_pinning_move_a_known_call():
    assert pool().unique() == pool().unique() == 1
    with temporary_backend(filling(5, priority=1)):
        assert pool().unique() == 5
        with mmops.use_backend("cpu"):
            assert pool().unique() == 1
        assert pool().unique() == 5
    assert pool().unique() == 1


def test_a_kernel_may_refuse_any_call_and_take_the_next():
    picky = filling(5, priority=1, unsupported=lambda maps, *_: "negative" if maps.sum() < 0 else None)
    with temporary_backend(picky):
        assert [pool(sign * MAPS).unique() for sign in (-1, 1, 1, -1, -1, 1)] == [-1, 5, 5, -1, -1, 5]


def test_a_kernel_that_becomes_unavailable_is_not_asked_again():
    backend = mmops.Backend("fickle", "cpu", priority=1)
    kernel = mock.Mock(side_effect=[torch.zeros(1, 2, 2, 2), mmops.KernelUnavailable("gone")])
    backend.kernel("roi_align")(kernel)
    with temporary_backend(backend):
        assert [pool().unique() for _ in range(3)] == [0, 1, 1]
    assert kernel.call_count == 2


def test_the_policy_reaches_a_known_fallback():
    previous = mmops.set_fallback("silent")
    try:
        with mock.patch.object(registry.get_backend("cpu"), "device_type", "absent"):
            registry.routes.clear()
            assert pool().unique() == pool().unique() == 1
            mmops.set_fallback("error")
            with pytest.raises(mmops.NoKernelError):
                pool()
    finally:
        mmops.set_fallback(previous)
        registry.routes.clear()


def test_sizes_that_change_with_every_call_are_not_all_kept(monkeypatch):
    monkeypatch.setattr(plans, "MOST_SIZES", 8)
    registry.routes.clear()
    for count in range(1, 50):
        assert len(nms(torch.tensor([[0.0, 0, 1, 1]]).repeat(count, 1), torch.rand(count), 0.5)[1]) == 1
    (plan,) = [each for each in registry.routes.values() if isinstance(each, plans.Plan)]
    assert 0 < len(plan.shapes) <= 8


def test_a_fused_form_serves_only_calls_that_nothing_else_must_see():
    boxes, scores = torch.tensor([[0.0, 0, 9, 9], [20, 0, 29, 9]]), torch.tensor([0.5, 0.25])
    backend = mmops.Backend("fuses", "cpu", priority=1)
    kernel = backend.kernel("nms", dtypes=torch.float32)(lambda *_: torch.tensor([0]))
    kernel.fused(lambda *_: (torch.zeros(1, 5), torch.tensor([1])))
    with temporary_backend(backend):
        assert nms(boxes, scores, 0.5)[1].tolist() == [1]
        for other in boxes.half(), boxes.T.contiguous().T, boxes.clone().requires_grad_():
            assert nms(other, scores, 0.5)[0].tolist() == [[0, 0, 9, 9, 0.5]]
        with torch.autograd.profiler.profile():
            assert nms(boxes, scores, 0.5)[1].tolist() == [0]
        assert batched_nms(boxes, scores, torch.tensor([0, 1]), {"iou_threshold": 0.5})[1].tolist() == [0, 1]
