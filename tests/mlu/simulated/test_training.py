import copy

import torch
from torch import nn

import mmops
from mmops.ops import DeformRoIPoolPack
from mmops.parallel import DataParallel
from mmops.testing import assert_close


class Head(nn.Module):
    """Classifies one box of each image, and notes where it ran."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 4, 3, padding=1)
        self.pool = DeformRoIPoolPack(2, 4, deform_fc_channels=8)
        self.classifier = nn.Linear(16, 2)
        self.places = []

    def forward(self, images, boxes):
        maps = self.backbone(images)
        rois = torch.cat([torch.arange(len(boxes), device=boxes.device)[:, None], boxes], dim=1)
        self.places.append((str(maps.device), mmops.explain("deform_roi_pool", maps, rois, None, 2).backend))
        return self.classifier(self.pool(maps, rois).flatten(1))


def train(model, images, boxes, labels):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), []
    for _ in range(12):
        optimizer.zero_grad()
        scores = model(images, boxes)
        loss = nn.functional.cross_entropy(scores, labels.to(scores.device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_a_deformable_head_trains_over_two_devices_as_on_the_host():
    torch.manual_seed(0)
    corners = torch.rand(5, 2) * 3
    batch = (torch.randn(5, 3, 8, 8), torch.cat([corners, corners + 4], 1), torch.tensor([0, 1, 1, 0, 1]))
    head = Head()
    on_host = copy.deepcopy(head)
    with mmops.use_backend("reference"):
        expected = train(on_host, *batch)

    losses = train(DataParallel(head, devices=["mlu:0", "mlu:1"]), *batch)

    assert set(head.places) == {("mlu:0", "mlu"), ("mlu:1", "mlu")}
    assert losses[-1] < losses[0] / 2
    assert head.pool.offset_fc[-1].weight.abs().max() > 0
    assert_close(torch.tensor(losses), torch.tensor(expected))
    assert_close(head.state_dict(), on_host.state_dict(), rtol=1e-3, atol=1e-5)
