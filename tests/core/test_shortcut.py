"""Whatever watches torch's ops must see these too, though plain eager calls go round `torch.library`."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import mmops
from mmops._core import registry
from mmops.ops import flip, roi_align
from mmops.testing import temporary_backend

IMAGE = torch.arange(24, dtype=torch.uint8).view(2, 4, 3)


def mirror(x):
    return flip(x, horizontal=True)


def test_a_plain_call_goes_round(monkeypatch):
    monkeypatch.setattr(registry.get_op("flip"), "overload", None)
    assert torch.equal(mirror(IMAGE), IMAGE.flip(1))


@pytest.mark.parametrize(
    ("base", "hook"), [(TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")]
)
def test_modes_see_the_op(base, hook):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    with type("Recorder", (base,), {hook: record})():
        mirror(IMAGE)
    assert torch.ops.mmops.flip.default in seen


@pytest.mark.filterwarnings("ignore")
def test_the_tracer_and_vmap_see_the_op():
    assert "mmops::flip" in str(torch.jit.trace(mirror, IMAGE).graph)
    images = torch.stack([IMAGE, IMAGE + 1])
    assert torch.equal(torch.vmap(mirror)(images), images.flip(2))


def test_the_profiler_sees_the_op():
    with torch.autograd.profiler.profile() as profile:
        mirror(IMAGE)
    assert "mmops::flip" in [event.name for event in profile.function_events]


def test_pins_hold_and_autocast_is_off_in_the_kernel():
    backend, seen = mmops.Backend("spy", "cpu", priority=-1), []
    backend.kernel("flip")(lambda x, dims: seen.append(torch.is_autocast_enabled("cpu")) or x.flip(dims))
    with temporary_backend(backend), mmops.use_backend("spy"):
        mirror(IMAGE)
        with torch.autocast("cpu"):
            mirror(IMAGE)
    assert seen == [False, False]


def test_a_wrong_result_still_names_the_backend():
    backend = mmops.Backend("wrong", "cpu", priority=1)
    backend.kernel("flip")(lambda x, dims: x[0])
    with (
        temporary_backend(backend),
        pytest.raises(mmops.KernelResultError, match=r"'wrong'.*shape \(2, 4, 3\)"),
    ):
        mirror(IMAGE)


def test_a_kernel_gets_the_same_options_either_way():
    backend, seen = mmops.Backend("spy", "cpu", priority=1), []
    backend.kernel("roi_align")(lambda input, rois, *options: seen.append(options) or input[..., :2, :2] + 0)
    with temporary_backend(backend):
        for wants_gradient in (False, True):
            roi_align(torch.ones(1, 1, 4, 4, requires_grad=wants_gradient), torch.zeros(1, 5), (2, 2), 1)
    assert repr(seen[0]) == repr(seen[1]) == "([2, 2], 1.0, 0, 'avg', True)"


def test_a_parameter_gets_a_gradient_unless_that_is_off():
    parameter = torch.nn.Parameter(IMAGE.float())
    assert mirror(parameter).requires_grad
    with torch.no_grad():
        assert not mirror(parameter).requires_grad


def test_a_lazy_negation_or_conjugate_is_applied():
    values = torch.complex(IMAGE.float(), IMAGE.float())
    for lazy in (values.conj(), values.conj().imag, torch._neg_view(IMAGE.float())):
        assert torch.equal(mirror(lazy), lazy.flip(1))
