import copy
import gc
import io

import pytest
import torch
from torch import nn

from mmops.testing import assert_close, devices, simulate_mlu


def test_it_is_a_device_type_of_torch():
    x = torch.arange(6.0).view(2, 3).to("mlu:1")
    gc.collect()
    assert type(x) is torch.Tensor
    assert x.device == torch.device("mlu", 1)
    assert (x * 2).t().tolist() == [[0, 6], [2, 8], [4, 10]]
    assert [str(each) for each in devices()] == ["cpu", "mlu:0", "mlu:1"]
    with pytest.raises(TypeError, match="mlu:1"):
        x.numpy()


def test_new_tensors_are_on_the_device_that_was_asked_for():
    x = torch.ones(3, device="mlu:1")
    made = [
        x.new_tensor([1]),
        x.new_zeros(2),
        torch.arange(3, device=x.device),
        torch.rand_like(x),
        x[[0, 2]],
    ]
    with torch.mlu.device(1):
        made.append(torch.zeros(2, device="mlu"))
    assert {each.device for each in made} == {x.device}
    assert torch.zeros(2, device="mlu").device.index == 0
    with pytest.raises(RuntimeError, match="invalid device mlu:2"):
        x.to("mlu:2")


def test_views_share_memory_and_copies_do_not():
    host = torch.zeros(2, 3)
    x = host.to("mlu:0")
    other, back = x.to("mlu:1"), x.cpu()
    x.t()[1].add_(5)
    assert x.tolist() == [[0, 5, 0], [0, 5, 0]]
    assert [each.sum().item() for each in (host, other, back)] == [0, 0, 0]
    out = x.new_empty(0)
    assert torch.add(x, 1, out=out).tolist() == out.tolist() == [[1, 6, 1], [1, 6, 1]]


@pytest.mark.parametrize("other", ["mlu:0", "cpu"])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.mm,
        torch.Tensor.mul_,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: a.index_select(0, b[0].long()),
        lambda a, b: b[a[0].long()],
        lambda a, b: torch.conv2d(a[None, None], b[None, None]),
    ],
)
def test_mixing_devices_raises(mix, other):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2, device="mlu:1"), torch.ones(2, 2, device=other))


def test_host_scalars_and_indices_mix_as_on_a_gpu():
    x = torch.arange(3, device="mlu:1")
    assert (x[torch.tensor([2, 1])] * torch.tensor(2)).tolist() == [4, 2]


def test_gradients_cross_devices():
    x = torch.ones(2, requires_grad=True)
    (x.to("mlu:0").to("mlu:1") * 2 + x.to("mlu:1")).sum().backward()
    assert x.grad.is_cpu
    assert x.grad.tolist() == [3, 3]


def _model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.LayerNorm(4), nn.Linear(4, 2))


def test_a_model_trains_as_on_the_host():
    states = []
    for device in ("cpu", "mlu:1"):
        model = _model().to(device)
        images, optimizer = torch.randn(5, 3, 4, 4).to(device), torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
        states.append(model.state_dict())
    assert {str(each.device) for each in states[1].values()} == {"mlu:1"}
    assert_close(states[1], states[0])


def test_a_model_can_be_copied_saved_and_loaded():
    model, file = _model().to("mlu:1"), io.BytesIO()
    torch.save(model.state_dict(), file)
    copied = copy.deepcopy(model)
    nn.init.zeros_(model[0].weight)
    file.seek(0)
    for state in (copied.state_dict(), torch.load(file)):
        assert str(state["0.weight"].device) == "mlu:1"
        assert_close(state, _model().state_dict())


def test_autocast_is_the_devices_own():
    layer, x = nn.Linear(2, 2).to("mlu:1"), torch.ones(1, 2, device="mlu:1")
    with torch.autocast("mlu", torch.float16):
        assert (layer(x).dtype, x.sin().dtype) == (torch.float16, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.float32


def test_inference_mode_does_not_leak():
    with torch.inference_mode():
        assert torch.ones(1, dtype=torch.int16, device="mlu:0").is_inference()
    assert not torch.ones(1, dtype=torch.int16, device="mlu:0").is_inference()


def test_simulating_again():
    simulate_mlu(2)
    with pytest.raises(RuntimeError, match="2 MLUs are simulated already"):
        simulate_mlu(3)
    assert torch.mlu.device_count() == 2


def test_a_python_number_beside_a_tensor():
    def results(x):
        return [x % 3, x & 6, x | 1, x << 2, x.fmod(4), x // 2, x + 1, x.clone().remainder_(2)]

    actual, expected = results(torch.arange(9, device="mlu:1")), results(torch.arange(9))
    assert [each.tolist() for each in actual] == [each.tolist() for each in expected]
