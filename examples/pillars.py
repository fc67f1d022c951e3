"""A small detector of cars: a network on each pillar's points, then convolutions on the view from above."""

import torch
import torch.nn.functional as F
from scans import GROUND, REACH, Scan
from torch import Tensor, nn

from mmops.ops import (
    boxes_iou3d,
    dynamic_scatter,
    nms3d,
    points_in_boxes_part,
    sigmoid_focal_loss,
    voxelization,
)

_PILLAR, _PILLARS = 0.4, 96  # A pillar's side in metres, and their number along each side of the view.
_GRID = [_PILLAR, _PILLAR, 4], [-REACH, -REACH, -3, REACH, REACH, 1]
_CAR = torch.tensor([GROUND, 4.2, 1.8, 1.5])  # Boxes are predicted as differences from this bottom and size.


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class PillarDetector(nn.Module):
    """Each cell of two by two pillars gives a score, and the box of the car that it lies in."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(5, width // 2), nn.ReLU())
        self.backbone = nn.Sequential(
            _block(width // 2, width, stride=2),
            *[_block(width, width, dilation=dilation) for dilation in (1, 2, 2, 1)],
        )
        self.head = nn.Conv2d(width, 9, 1)
        nn.init.constant_(self.head.bias[:1], -3)
        steps = (torch.arange(_PILLARS // 2) * 2 + 0.5) * _PILLAR - REACH
        self.centres = torch.cartesian_prod(steps, steps).flip(1)

    def forward(self, clouds: list[Tensor]) -> Tensor:
        """Return `(B, cells, 9)`: a logit, then a box as `_encode` writes it."""
        cells = [F.pad(voxelization(each, *_GRID, -1), (1, 0), value=at) for at, each in enumerate(clouds)]
        points, cells = torch.cat(clouds), torch.cat(cells)
        in_pillar = (points[:, :2] + REACH) / _PILLAR % 1 - 0.5
        # Which sides of a car are seen depends on where the sensor is.
        features = torch.cat([in_pillar, points[:, 2:] - GROUND, F.normalize(points[:, :2])], dim=1)
        pillars, cells = dynamic_scatter(self.encoder(features), cells, "max")

        batch, _, row, column = cells.long().unbind(1)
        view = pillars.new_zeros(len(clouds), _PILLARS, _PILLARS, pillars.shape[1])
        view[batch, row, column] = pillars
        return self.head(self.backbone(view.permute(0, 3, 1, 2))).flatten(2).mT

    def loss(self, scans: list[Scan]) -> Tensor:
        outputs = self([scan.points for scan in scans]).flatten(0, 1)
        probes, owners, targets = F.pad(self.centres, (0, 1), value=GROUND + 0.5), [], []
        for scan in scans:
            owners.append(points_in_boxes_part(probes[None], scan.cars[None])[0].long())
            on_car = owners[-1] >= 0
            targets.append(_encode(scan.cars[owners[-1][on_car]], self.centres[on_car]))
        on_car = torch.cat(owners) >= 0
        scores = sigmoid_focal_loss(outputs[:, :1], (~on_car).long(), alpha=0.5, reduction="sum")
        boxes = F.smooth_l1_loss(outputs[on_car, 1:], torch.cat(targets), reduction="sum", beta=0.1)
        return (2 * scores + boxes) / on_car.sum().clamp(min=1)

    @torch.no_grad()
    def detect(self, cloud: Tensor, threshold: float = 0.5) -> Tensor:
        """Return the cars in a cloud, `(T, 7)`."""
        outputs = self([cloud])[0]
        likely = outputs[:, 0].sigmoid() > threshold
        scores, codes, centres = outputs[likely, 0].sigmoid(), outputs[likely, 1:], self.centres[likely]
        boxes = _decode(codes, centres)
        # Each kept box becomes the mean of those that overlap it.
        votes = F.normalize((boxes_iou3d(boxes[nms3d(boxes, scores, 0.01)], boxes) > 0.2) * scores, p=1)
        return _decode(votes @ codes, votes @ centres)


def _encode(boxes: Tensor, centres: Tensor) -> Tensor:
    """A box looks the same from both ends, so its yaw is doubled."""
    turn = 2 * boxes[:, 6:]
    return torch.cat([boxes[:, :2] - centres, boxes[:, 2:6] - _CAR, turn.cos(), turn.sin()], dim=1)


def _decode(codes: Tensor, centres: Tensor) -> Tensor:
    yaws = torch.atan2(codes[:, 7:], codes[:, 6:7]) / 2
    return torch.cat([codes[:, :2] + centres, codes[:, 2:6] + _CAR, yaws], dim=1)
