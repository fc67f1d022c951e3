import copy

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, ImgDataPreprocessor, is_model_wrapper
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData

from mmops.parallel import DataParallel, collate, gather, is_module_wrapper, scatter
from mmops.testing import assert_close

TWO = ["cpu", "cpu"]


class Sample(BaseDataElement):
    """Keeps a field behind a property, as MMDetection's samples do."""

    @property
    def truth(self):
        return self._truth

    @truth.setter
    def truth(self, value):
        self.set_field(value, "_truth", dtype=InstanceData)


class Boxes:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Boxes(self.tensor.to(device))


def sample(number):
    truth = InstanceData(labels=torch.full((number,), number))
    return Sample(metainfo={"number": number}, truth=truth, boxes=Boxes(torch.ones(number, 4)))


def test_a_list_of_samples_is_dealt_out_whole_beside_the_images(device):
    samples = [sample(number) for number in range(5)]
    batch = collate([{"inputs": torch.tensor(each.number), "data_samples": each} for each in samples])
    parts = scatter(batch, [device] * 2)
    assert [part["inputs"].tolist() for part in parts] == [[0, 1, 2], [3, 4]]
    assert [[each.number for each in part["data_samples"]] for part in parts] == [[0, 1, 2], [3, 4]]
    last = parts[1]["data_samples"][1]
    assert last.truth.labels.device == last.boxes.tensor.device == device
    last.prediction = torch.ones(1)
    assert "prediction" not in samples[4]
    joined = gather(parts, "cpu")["data_samples"]
    assert [type(each) for each in joined] == [Sample] * 5 and joined[4].boxes.tensor.is_cpu
    assert_close([each.truth.labels for each in joined], [each.truth.labels for each in samples])


def test_samples_as_arguments_are_no_list():
    first, second = (BaseDataElement(rows=torch.arange(2) + start) for start in (0, 10))
    model = torch.nn.Module()
    model.forward = lambda a, b: a.rows + b.rows
    assert DataParallel(model, TWO)(first, second).tolist() == [10, 12]


def test_instances_split_in_every_field():
    instances = InstanceData(
        metainfo={"id": 7}, scores=torch.arange(3), names=list("abc"), areas=np.arange(3)
    )
    first, second = scatter(instances, TWO)
    assert (first.names, second.names, second.scores.tolist(), second.areas.tolist()) == (
        ["a", "b"],
        ["c"],
        [2],
        [2],
    )
    joined = gather([first, second], "cpu")
    assert (type(joined), joined.id, joined.names) == (InstanceData, 7, list("abc"))
    assert joined.scores.tolist() == joined.areas.tolist() == [0, 1, 2]
    assert [len(each) for each in scatter(InstanceData(scores=torch.ones(0)), TWO)] == [0, 0]


def test_a_config_dict_keeps_its_type():
    first, _ = scatter(ConfigDict(inner={"rows": torch.arange(4)}), TWO)
    assert type(first) is type(first.inner) is ConfigDict and first.inner.rows.tolist() == [0, 1]


def test_gather_drops_no_metainfo():
    elements = [
        BaseDataElement(metainfo={"id": number, "size": (2, 2)}, x=torch.ones(1)) for number in (1, 2)
    ]
    joined = gather(elements, "cpu")
    assert joined.metainfo == {"id": [1, 2], "size": (2, 2)} and joined.x.shape == (2,)
    assert elements[0].id == 1


class Regressor(BaseModel):
    def __init__(self):
        super().__init__(ImgDataPreprocessor(mean=[0.0], std=[2.0]))
        self.head = torch.nn.Linear(12, 1)

    def forward(self, inputs, data_samples, mode):
        guesses = self.head(inputs.flatten(1)).squeeze(1)
        if mode == "loss":
            return {"loss": (guesses - torch.stack([each.value for each in data_samples])).square().mean()}
        return [each.new(guess=guess) for each, guess in zip(data_samples, guesses, strict=True)]


class Guesses(BaseMetric):
    default_prefix = "guess"

    def process(self, data_batch, data_samples):
        self.results += [each["guess"].item() for each in data_samples]

    def compute_metrics(self, results):
        return {str(at): guess for at, guess in enumerate(results)}


def run(model, folder):
    torch.manual_seed(0)
    data = [
        {"inputs": torch.rand(3, 2, 2), "data_samples": BaseDataElement(value=torch.rand(()))}
        for _ in range(9)
    ]
    loader = {"dataset": data, "batch_size": 4, "sampler": {"type": "DefaultSampler", "shuffle": False}}
    runner = Runner(
        model,
        str(folder),
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": 2},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=[Guesses()],
        experiment_name=folder.name,
        log_level="ERROR",
    )
    assert runner.model is model
    runner.train()
    return runner.test()


def test_the_runner_trains_and_tests_over_two_replicas_as_over_none(tmp_path):
    model = Regressor()
    wrapped = DataParallel(copy.deepcopy(model), TWO)
    assert is_model_wrapper(wrapped) and is_module_wrapper(wrapped) and not is_module_wrapper(model)
    sizes = set()
    wrapped.module.head.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0])))
    guesses = run(wrapped, tmp_path / "wrapped")
    assert len(guesses) == 9 and guesses == pytest.approx(run(model, tmp_path / "plain"), abs=1e-5)
    assert sizes == {1, 2}
    assert_close(wrapped.module.state_dict(), model.state_dict())


def test_an_overridden_step_runs_on_one_device_and_is_refused_on_two():
    class Custom(Regressor):
        def train_step(self, data, optim_wrapper):
            return {"images": len(data["inputs"])}

    data = {"inputs": [torch.rand(3, 2, 2)] * 2}
    assert DataParallel(Custom(), ["cpu"]).train_step(data, None) == {"images": 2}
    with pytest.raises(NotImplementedError, match="Custom overrides mmengine's train_step"):
        DataParallel(Custom(), TWO).train_step(data, None)
