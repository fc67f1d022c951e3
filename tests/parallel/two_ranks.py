"""Run by `test_distributed.py` under torchrun. Each way of training must match one process on all data."""

import copy
import datetime
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from mmengine.model import BaseModel, is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import nn

from mmops.ops import DeformRoIPoolPack
from mmops.parallel import DataContainer, DistributedDataParallel, collate, scatter

# The RoIs of each rank's image, step by step.
ROI_COUNTS = [(2, 3), (3, 0), (0, 0), (1, 2)]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(3, 4, 1), DeformRoIPoolPack(2, 4, deform_fc_channels=8)

    def forward(self, img, boxes):
        rois = torch.cat([nn.functional.pad(each, (1, 0), value=at) for at, each in enumerate(boxes)])
        return self.pool(self.stem(img), rois).square().sum() / len(img)

    def train_step(self, data, optimizer=None):
        loss = self(**data)
        if optimizer is not None:
            update(loss, optimizer)
        return {"loss": loss}

    def val_step(self, data):
        return data["img"].shape


class EngineDetector(BaseModel):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, img, boxes, mode):
        return {"loss": self.detector(img, boxes)} if mode == "loss" else [img.shape]


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, step, images):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(1)
    for counts in ROI_COUNTS:
        samples = [
            {
                "img": DataContainer(torch.randn(3, 8, 8), stack=True),
                "boxes": DataContainer(torch.rand(count, 4) * 3 + torch.tensor([0.0, 0, 4, 4])),
            }
            for count in counts
        ]
        batch = collate(samples[images], len(samples[images]))
        step(model, batch, optimizer)
    return batch


def unwrapped(batch):
    return scatter(batch, ["cpu"])[0]


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = dist.get_rank()
    torch.manual_seed(0)
    start = Detector()
    ways = {
        "forward": ({}, lambda model, batch, optimizer: update(model(**batch), optimizer)),
        "loss returned": (
            {"device_ids": [rank], "find_unused_parameters": True},
            lambda model, batch, optimizer: update(model.train_step(batch)["loss"], optimizer),
        ),
        "update inside": ({}, lambda model, batch, optimizer: model.train_step(batch, optimizer)),
        "mmengine": (
            {},
            lambda model, batch, optimizer: model.train_step(unwrapped(batch), OptimWrapper(optimizer)),
        ),
    }
    weights = {"start": start.state_dict()}
    for name, (options, step) in ways.items():
        detector = copy.deepcopy(start)
        model = DistributedDataParallel(
            EngineDetector(detector) if name == "mmengine" else detector, **options
        )
        assert is_model_wrapper(model)
        batch = train(model, step, slice(rank, rank + 1))
        weights[name] = detector.state_dict()
        if rank == 0:  # Alone: it must not wait for the other rank.
            assert model.val_step(batch) in ((1, 3, 8, 8), [(1, 3, 8, 8)])
    alone = copy.deepcopy(start)
    train(alone, lambda model, batch, optimizer: model.train_step(unwrapped(batch), optimizer), slice(2))
    torch.save({**weights, "one process": alone.state_dict()}, Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()
    time.sleep(1)  # A gloo thread that frees a tensor while Python shuts down aborts the process.


if __name__ == "__main__":
    main(sys.argv[1])
