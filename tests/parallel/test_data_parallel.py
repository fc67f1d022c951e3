import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import mmops
from mmops._core import select
from mmops.ops import DeformRoIPoolPack
from mmops.parallel import DataContainer, DataParallel, collate, is_module_wrapper, scatter, scatter_kwargs
from mmops.parallel._replicas import run_all
from mmops.testing import assert_close, devices

TWO = ["cpu", "cpu"]


class Detector(nn.Module):
    """Follows mmcv 1: a step returns its loss."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.pool = DeformRoIPoolPack(2, 4, deform_fc_channels=8)
        nn.init.normal_(self.pool.offset_fc[4].weight)
        self.first = self.tied = nn.Linear(16, 16)

    def forward(self, img, boxes):
        rois = torch.cat([nn.functional.pad(each, (1, 0), value=at) for at, each in enumerate(boxes)])
        return {"scores": self.tied(self.first(self.pool(self.stem(img), rois).flatten(1)))}

    def train_step(self, data, optimizer=None):
        scores = self(**data)["scores"]
        loss = scores.square().sum() / len(data["img"])
        return {
            "loss": loss,
            "log_vars": {"loss": loss.item()},
            "num_samples": len(data["img"]),
            "scores": scores,
        }

    val_step = test_step = train_step


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def samples(*box_counts):
    torch.manual_seed(0)
    corners = torch.tensor([0.0, 0, 4, 4])
    return [
        {
            "img": DataContainer(torch.randn(3, 8, 8), True),
            "boxes": DataContainer(torch.rand(count, 4) * 3 + corners),
        }
        for count in box_counts
    ]


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


def two_like(device):
    """Return two different devices of that type, where there are two."""
    return [next(each for each in devices() if each.type == device.type), device]


@pytest.mark.parametrize("box_counts", [(2, 1, 3, 1), (2, 3, 0, 0), (1, 2, 3), (2,)])
def test_two_replicas_give_the_unwrapped_models_gradients(box_counts, device):
    data, model = samples(*box_counts), Detector()
    wrapped = DataParallel(copy.deepcopy(model), two_like(device))
    expected = model(torch.stack([each["img"].data for each in data]), [each["boxes"].data for each in data])
    output = wrapped(**collate(data, 2))
    assert_close(output, expected)
    assert_close(
        gradients(output["scores"].square().sum(), wrapped),
        gradients(expected["scores"].square().sum(), model),
    )


@pytest.mark.parametrize("step", ["train_step", "val_step", "test_step"])
def test_a_step_gives_the_same_on_one_device_and_on_two(step):
    data, model = samples(1, 2, 3), Detector()
    optimizer = torch.optim.SGD(model.parameters())
    one = getattr(DataParallel(model, [-1]), step)(collate(data, 3), optimizer)
    two = getattr(DataParallel(model, TWO), step)(collate(data, 2), optimizer=optimizer)
    assert two["num_samples"] == 3 and two["log_vars"] == pytest.approx(one["log_vars"], rel=1e-5)
    assert_close([two["loss"], two["scores"]], [one["loss"], one["scores"]])
    assert_close(gradients(two["loss"], model), gradients(one["loss"], model))
    optimizer.step()


def test_replicas_may_not_step_the_optimizer():
    model = nn.Linear(2, 2)
    model.train_step = lambda rows, optimizer: optimizer.step()
    optimizer = torch.optim.SGD(model.parameters())
    assert DataParallel(model, ["cpu"]).train_step(torch.ones(2, 2), optimizer) is None
    with pytest.raises(RuntimeError, match="steps the optimizer can't run on several replicas"):
        DataParallel(model, TWO).train_step(torch.ones(2, 2), optimizer)


@pytest.mark.parametrize("empty", [[], {}, ()])
def test_keywords_alone_with_an_empty_container(empty):
    seen = []
    wrapped = DataParallel(Call(lambda input: seen.append(input) or input["data"] * 2), TWO)
    assert wrapped(input={"data": torch.arange(4), "unused": empty}).tolist() == [0, 2, 4, 6]
    assert [(each["data"].tolist(), each["unused"]) for each in seen] == [([0, 1], empty), ([2, 3], empty)]


def test_one_row_runs_one_replica_and_no_arguments_run_all():
    seen = []
    wrapped = DataParallel(Call(lambda *rows, **kwargs: seen.append(len(rows)) or torch.tensor(1.0)), TWO)
    assert wrapped(torch.ones(1, 3), mode="loss").shape == () and seen == [1]
    assert wrapped().tolist() == [1, 1] and seen == [1, 0, 0]


def test_replicas_may_change_their_inputs_in_place():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))
    rows = torch.randn(4, 3)
    expected = gradients(model(rows.clone()).sum(), model)
    assert_close(gradients(DataParallel(model, TWO)(rows).sum(), model), expected)


def test_buffers_follow_the_first_replica():
    rows, norm = torch.randn(8, 3), nn.BatchNorm1d(3)
    wrapped = DataParallel(copy.deepcopy(norm), TWO)
    wrapped(rows)
    norm(rows[:4])
    assert_close(wrapped.module.state_dict(), norm.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.RNN(3, 2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.ReLU())),
        lambda: nn.LazyLinear(2),
    ],
)
def test_modules_that_hold_their_parameters_in_other_ways(build, device):
    model, input = build(), torch.randn(5, 4, 3)
    expected = model(input)[0]
    expected_gradients = gradients(expected.sum(), model)
    output = DataParallel(model, two_like(device), dim=1)(input)[0]
    assert_close([output, gradients(output.sum(), model)], [expected, expected_gradients])


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(step, loss)


@pytest.mark.parametrize(
    "error", [ValueError("bad row"), KeyError("img"), AssertionError(), Diverged(3, 1e9)]
)
def test_a_replicas_error_reaches_the_caller_with_its_device(error, device):
    def fail_on_the_second(rows):
        if rows[0] == 1:
            raise error
        return rows

    with pytest.raises(type(error), match=f"in replica 1 on device {device}") as caught:
        DataParallel(Call(fail_on_the_second), two_like(device))(torch.arange(2))
    assert caught.value is error


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_threads_inherit_the_callers_modes(mode):
    def modes():
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, select.pin.name

    with mode(), torch.autocast("cpu", torch.float16), mmops.use_backend("reference"):
        inherited, thread = run_all([modes, threading.get_ident], [torch.device("cpu"), torch.device("meta")])
        assert inherited == modes() and thread != threading.get_ident()


def test_it_is_a_wrapper_like_torchs():
    wrapped = DataParallel(nn.Linear(2, 2), device_ids=[-1, -1])
    assert list(wrapped.state_dict()) == ["module.weight", "module.bias"]
    assert is_module_wrapper(wrapped) and not is_module_wrapper(wrapped.module)
    for clone in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert_close(clone(torch.ones(2, 2)), wrapped(torch.ones(2, 2)))
    assert_close(DataParallel(copy.deepcopy(wrapped.module))(torch.ones(3, 2)), wrapped(torch.ones(3, 2)))


@pytest.mark.skipif(len(devices()) > 1, reason="there is an accelerator")
def test_without_an_accelerator_a_number_is_the_cpu():
    model, rows = nn.Linear(2, 2), torch.randn(4, 2)
    for wrapped in (DataParallel(model, device_ids=[0]), DataParallel(model, range(2), output_device=0)):
        assert_close(wrapped(rows), model(rows))
        assert (wrapped.device_ids, wrapped.src_device_obj) == ([], torch.device("cpu"))


def test_mmcvs_name_for_the_devices():
    assert scatter(torch.arange(2), target_gpus=[-1])[0].tolist() == [0, 1]
    assert scatter_kwargs([1], {"x": 2}, target_gpus=[-1], dim=0) == (((1,),), ({"x": 2},))


class Overriding(DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        self.seen = [("scatter", device_ids)]
        return scatter_kwargs(inputs, kwargs, device_ids, dim=self.dim)

    def replicate(self, module, device_ids):
        self.seen.append(("replicate", device_ids))
        return super().replicate(module, device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        self.seen.append(("parallel_apply", [type(each) for each in replicas]))
        return super().parallel_apply(replicas, inputs, kwargs)

    def gather(self, outputs, output_device):
        self.seen.append(("gather", output_device))
        return [super(Overriding, self).gather([each], output_device) for each in outputs]


def test_overrides_are_used_where_torch_uses_them():
    model, rows = nn.Linear(2, 2), torch.randn(3, 2)
    model.val_step = model.forward
    two, one = Overriding(model, TWO), Overriding(model, ["cpu"])
    assert_close(two(rows), list(model(rows).chunk(2)))
    stages = {"scatter": [-1, -1], "replicate": [-1, -1], "parallel_apply": [nn.Linear] * 2, "gather": -1}
    assert two.seen == list(stages.items())
    assert_close(two.val_step(rows), list(model(rows).chunk(2)))
    assert [stage for stage, _ in two.seen] == ["scatter", "replicate", "gather"]
    assert_close(one(rows), model(rows))
    assert one.seen == [("scatter", [-1])]


def compiled_whole(model):
    return torch.compile(model, backend="eager")


def compiled_in_part(model):
    return nn.Sequential(compiled_whole(model[0]), model[1])


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def with_a_compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


@pytest.mark.parametrize(
    "compile", [compiled_whole, compiled_in_part, compiled_in_place, with_a_compiled_forward]
)
def test_a_compiled_model_runs_and_is_unharmed(compile):
    model, rows = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(8, 3)
    plain, parameters = DataParallel(copy.deepcopy(model), TWO), list(model.parameters())
    output, expected = DataParallel(compile(model), TWO)(rows), plain(rows)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_close([output, model.state_dict()], [expected, plain.module.state_dict()])
    assert_close(gradients(output[:, 0].exp().sum(), model), gradients(expected[:, 0].exp().sum(), plain))


def test_one_that_mmcv_pickled_on_the_cpu_runs():
    model, rows = nn.Linear(2, 2), torch.randn(3, 2)
    state = vars(nn.ModuleDict({"module": model})) | {"device_ids": [], "dim": 0}
    wrapped = DataParallel.__new__(DataParallel)
    wrapped.__setstate__(state)
    assert_close(wrapped(rows), model(rows))


def test_bad_use_is_named():
    wrapped = DataParallel(nn.Linear(2, 2), TWO)
    with pytest.raises(AttributeError, match="must have a val_step, but Linear has none"):
        wrapped.val_step(torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"module\.weight must be on the first device, cpu, got meta"):
        wrapped.to("meta")(torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"devices\[0\] must be a device that is present"):
        DataParallel(nn.ReLU(), ["cuda:99"])
