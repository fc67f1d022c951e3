import decimal
import math
import random

import pytest
import torch
import torchvision
from torch.nn.functional import cross_entropy, one_hot

import mmops
from mmops.ops import SigmoidFocalLoss, SoftmaxFocalLoss, sigmoid_focal_loss, softmax_focal_loss
from mmops.testing import assert_close


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with mmops.use_backend(request.param):
        yield


def with_gradient(function, logits, *args):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *args)
    upstream = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0))
    return loss, *torch.autograd.grad(loss, logits, upstream.to(loss.dtype))


def from_torchvision(logits, labels, gamma, alpha, weight, reduction):
    targets = one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits.dtype)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets, alpha, gamma)
    if weight is not None:
        loss = loss * torch.cat([weight, torch.ones(1)])[labels, None]
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / len(logits)}[reduction]


@pytest.mark.parametrize("seed", range(16))
def test_sigmoid_equals_torchvision(backend, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    classes = [1, 2, 15, 16, 17, 80, 1023, 1203][seed % 8]
    rows = rng.choice([1, 7, 70_000 // classes])
    logits, labels = 3 * torch.randn(rows, classes), torch.randint(classes + 1, (rows,))
    weight = rng.choice([None, torch.rand(classes)])
    options = rng.choice([0, 0.5, 1, 2, 3.5]), rng.random(), weight, ["none", "sum", "mean"][seed % 3]
    expected = with_gradient(from_torchvision, logits.double(), labels, *options)
    assert_close(with_gradient(sigmoid_focal_loss, logits, labels, *options), expected, check_dtype=False)


def test_minus_one_is_the_background_too(backend):
    loss = sigmoid_focal_loss(torch.zeros(2, 3), torch.tensor([1, -1]), 2, 0.25, None, "sum")
    assert loss.item() == pytest.approx(math.log(2))


def exact_loss_and_slope(logit, gamma):
    """Of a wrong class, with alpha 0, in 400 digits."""
    with decimal.localcontext(decimal.Context(prec=400)):
        odds, gamma = decimal.Decimal(logit).exp(), decimal.Decimal(gamma)
        p, entropy = odds / (1 + odds), (1 + odds).ln()
        discount = (gamma * p.ln()).exp()
        return float(discount * entropy), float(discount * (gamma * (1 - p) * entropy + p))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("dtype, rtol", [(torch.float32, 4e-6), (torch.float64, 1e-13)])
def test_sigmoid_is_accurate_at_any_logit(backend, gamma, dtype, rtol):
    sizes = [1e-9, 0.01, 0.34, 0.35, 0.7, 1, 2.5, 9, 17, 20, 37, 80, 90, 200, 700, 720]
    logits = torch.tensor([0, *sizes, *[-size for size in sizes]], dtype=dtype)[:, None].requires_grad_()
    loss = sigmoid_focal_loss(logits, torch.ones(len(logits), dtype=torch.long), gamma, 0, None, "none")
    actual = torch.cat([loss, *torch.autograd.grad(loss.sum(), logits)], dim=1)
    expected = torch.tensor([exact_loss_and_slope(x, gamma) for x in logits.flatten().tolist()], dtype=dtype)
    assert_close(actual, expected, rtol=rtol, atol=4 * torch.finfo(dtype).tiny)


@pytest.mark.parametrize("label, expected", [(0, 2.2e-6), (1, 8.074), (2, 7.042)])
def test_half_logits(backend, label, expected):
    logits = torch.tensor([[9.3906, -4.2344]], dtype=torch.float16)
    loss, gradient = with_gradient(sigmoid_focal_loss, logits, torch.tensor([label]), 2, 0.25, None, "sum")
    assert loss.dtype == torch.float16
    assert loss.item() == pytest.approx(expected, rel=1e-3, abs=1e-7)
    assert gradient.isfinite().all()


def test_a_half_mean_does_not_overflow_on_the_way(backend):
    logits = torch.full((1000, 8), 20, dtype=torch.float16)
    assert sigmoid_focal_loss(logits, torch.full((1000,), 8)).item() == 120


@pytest.mark.parametrize("function", [sigmoid_focal_loss, softmax_focal_loss])
def test_autocast_gives_float32(function):
    logits, labels = torch.randn(9, 4).bfloat16(), torch.randint(4, (9,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = function(logits, labels)
    assert_close(loss, function(logits.float(), labels), rtol=0, atol=0)
    assert function(logits, labels).dtype == torch.bfloat16


def softmax_by_definition(logits, labels, gamma, alpha, weight, reduction):
    entropy = cross_entropy(logits, labels, reduction="none")
    loss = alpha * (1 - (-entropy).exp()) ** gamma * entropy * weight[labels]
    return {"none": loss, "sum": loss.sum(), "mean": loss.mean()}[reduction]


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_softmax_is_discounted_cross_entropy(gamma, reduction):
    torch.manual_seed(0)
    call = torch.randn(5, 11).T, torch.randint(5, (11,)), gamma, 0.4, torch.rand(5), reduction
    assert_close(with_gradient(softmax_focal_loss, *call), with_gradient(softmax_by_definition, *call))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_softmax_is_stable_at_large_logits(gamma):
    logits = torch.tensor([[1e4, -1e4], [1e4, -1e4], [3, -math.inf]], requires_grad=True)
    loss = softmax_focal_loss(logits, torch.tensor([0, 1, 0]), gamma, 1, None, "none")
    loss.sum().backward()
    assert loss.tolist() == [0, 2e4, 0]
    assert logits.grad.tolist() == [[0, 0], [1, -1], [0, 0]]


def test_softmax_takes_narrow_labels():
    logits, labels = torch.randn(4, 300), torch.tensor([0, 255, 7, 100])
    assert torch.equal(softmax_focal_loss(logits, labels.byte()), softmax_focal_loss(logits, labels))


@pytest.mark.parametrize("label", [-1, -100])
def test_softmax_ignores_a_negative_label(label):
    logits = torch.tensor([[0.0, 0.0], [math.nan, 1]])
    loss, gradient = with_gradient(softmax_focal_loss, logits, torch.tensor([0, label]), 2, 1, torch.ones(2))
    assert loss.item() == pytest.approx(math.log(2) / 4 / 2)
    assert gradient[0].all() and gradient[1].tolist() == [0, 0]


def test_softmax_has_no_background():
    call = torch.zeros(2, 3), torch.tensor([0, 3])
    with pytest.raises(ValueError, match="target row 1 has label 3: it must be from 0 to 2"):
        softmax_focal_loss(*call)
    compiled = torch.compile(softmax_focal_loss, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(*call, reduction="none").isnan().tolist() == [False, True]


@pytest.mark.parametrize("function", [sigmoid_focal_loss, softmax_focal_loss])
def test_no_rows(function):
    loss, gradient = with_gradient(function, torch.empty(0, 3), torch.empty(0, dtype=torch.long))
    assert loss.item() == 0
    assert gradient.shape == (0, 3)


@pytest.mark.parametrize(
    "module, function", [(SigmoidFocalLoss, sigmoid_focal_loss), (SoftmaxFocalLoss, softmax_focal_loss)]
)
def test_modules(module, function):
    logits, labels, weight = torch.randn(6, 3), torch.randint(3, (6,)), torch.rand(3)
    loss = module(1.5, 0.4, weight, "SUM")
    assert torch.equal(loss(logits, labels), function(logits, labels, 1.5, 0.4, weight, "sum"))
    assert list(loss.state_dict()) == ["weight"]
    assert not module(2, 0.25).state_dict()
    assert repr(loss) == f"{module.__name__}(gamma=1.5, alpha=0.4, reduction=sum)"
