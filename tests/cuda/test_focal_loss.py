import pytest
import torch

import mmops
from mmops.ops import sigmoid_focal_loss
from mmops.testing import assert_close
from tests.cuda.device import on_cuda


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@on_cuda
def test_each_loss_is_accurate_however_small(device, gamma):
    logits = torch.linspace(-40, 40, 641, device=device)[:, None]
    outcomes = []
    for backend, dtype in [("cuda", torch.float32), ("reference", torch.float64)]:
        leaf = logits.to(dtype).detach().requires_grad_()
        with mmops.use_backend(backend):
            loss = sigmoid_focal_loss(leaf, torch.arange(641, device=device) % 2, gamma, reduction="none")
        outcomes.append([loss.float(), torch.autograd.grad(loss.sum(), leaf)[0].float()])
    assert_close(*outcomes, rtol=3e-5, atol=1e-37)


@on_cuda
def test_a_bad_label_makes_its_row_nan(device):
    from mmops.backends.cuda import focal_loss as kernels

    labels = torch.tensor([0, -2, 3, 4, 2**32, -1], device=device)
    call = torch.zeros(6, 3, device=device), labels, torch.ones(3, device=device), 2.0, 0.25, "none"
    loss = kernels.sigmoid_focal_loss(*call)
    for result in (loss, kernels.sigmoid_focal_loss_backward(torch.ones_like(loss), *call)):
        assert result.isnan().sum(1).tolist() == [0, 3, 0, 3, 3, 0]
