"""Each private call into torch, so that a change there fails here by name."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mmops._core import torch_private


def test_autograd_can_be_switched_off_and_on_again_below_an_op():
    leaf = torch.ones(1, requires_grad=True)
    with torch_private.below_autograd():
        assert not (leaf * 2).requires_grad
        with torch_private.autograd_below_an_op():
            assert torch.autograd.grad(leaf * 2, leaf)[0] == 2


def test_skipping_the_autocast_key_switches_autocast_off():
    with torch.autocast("cpu"), torch_private.without_key("AutocastCPU"):
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_traced_tensors_are_told_from_real_ones():
    assert torch_private.is_traced(FakeTensorMode().from_tensor(torch.ones(1)))
    assert not torch_private.is_traced(torch.nn.Parameter(torch.ones(1)))


def test_forward_mode_shows():
    with torch.autograd.forward_ad.dual_level():
        assert torch_private.is_forward_mode_on()
    assert not torch_private.is_forward_mode_on()
