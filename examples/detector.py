"""A small two-stage detector: proposals from every cell, refined on deformably pooled features."""

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.nn import functional

from mmops.ops import DeformRoIPoolPack, batched_nms, bbox_overlaps, nms

STRIDE = 8
ANCHOR = 48
CHANNELS = 48


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Express corners as moves of an anchor's corners, in fifths of its size."""
    return 5 * (boxes - anchors) / (anchors[:, 2:] - anchors[:, :2]).clamp(min=1).repeat(1, 2)


def decode(moves: Tensor, anchors: Tensor) -> Tensor:
    return anchors + moves * (anchors[:, 2:] - anchors[:, :2]).repeat(1, 2) / 5


def stage_loss(predicted: Tensor, anchors: Tensor, truth: Tensor, least_iou: float) -> Tensor:
    """Each row predicts a score and four moves. An anchor is positive from `least_iou` on."""
    iou, nearest = bbox_overlaps(anchors, truth).max(1)
    positive = iou >= least_iou
    moves = encode(truth[nearest], anchors)[positive]
    box_loss = functional.smooth_l1_loss(predicted[positive, 1:], moves, reduction="sum", beta=0.1)
    score_loss = functional.binary_cross_entropy_with_logits(predicted[:, 0], positive.float())
    return score_loss + box_loss / max(moves.numel(), 1)


def block(channels_in: int, channels_out: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU())


class Detector(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            block(1, 16, stride=2),
            block(16, 32, stride=2),
            block(32, CHANNELS, stride=2),
            block(CHANNELS, CHANNELS),
            block(CHANNELS, CHANNELS, dilation=2),
        )
        self.proposer = nn.Conv2d(CHANNELS, 5, 3, padding=1)
        self.pool = DeformRoIPoolPack(5, CHANNELS, deform_fc_channels=64, spatial_scale=1 / STRIDE)
        self.refiner = nn.Sequential(
            nn.Flatten(), nn.Linear(25 * CHANNELS, 128), nn.ReLU(), nn.Linear(128, 5)
        )

    def forward(self, image: list[Tensor], boxes: list[Tensor] | None = None, mode: str = "predict"):
        """Return the losses in mode "loss"; else each image's detections, as x1, y1, x2, y2, score."""
        features = self.backbone(torch.stack(image))
        anchors = self.anchors(features)
        proposed = self.proposer(features).flatten(2).transpose(1, 2)
        proposals = [self.propose(each.detach(), anchors) for each in proposed]
        if mode == "loss":  # Shaken boxes and plain anchors teach the second stage what a near miss is.
            shaken = [each + 8 * torch.randn_like(each) for each in proposals]
            plain = anchors[torch.randint(len(anchors), (8,))]
            proposals = [torch.cat([*pair, plain]) for pair in zip(proposals, shaken, strict=True)]
        rois = torch.cat([functional.pad(each, (1, 0), value=at) for at, each in enumerate(proposals)])
        refined = self.refiner(self.pool(features, rois))
        if mode == "loss":
            per_image = refined.split([len(each) for each in proposals])
            first = [
                stage_loss(each, anchors, truth, 0.4) for each, truth in zip(proposed, boxes, strict=True)
            ]
            second = [stage_loss(*each, 0.5) for each in zip(per_image, proposals, boxes, strict=True)]
            return {"proposal_loss": torch.stack(first), "refine_loss": torch.stack(second)}
        config = {"iou_threshold": 0.3, "score_threshold": 0.5}
        found, kept = batched_nms(
            decode(refined[:, 1:], rois[:, 1:]), refined[:, 0].sigmoid(), rois[:, 0], config
        )
        return [found[rois[kept, 0] == at] for at in range(len(image))]

    def propose(self, proposed: Tensor, anchors: Tensor) -> Tensor:
        most = 16 if self.training else 100
        return nms(decode(proposed[:, 1:], anchors), proposed[:, 0], 0.6, max_num=most)[0][:, :4]

    @staticmethod
    def anchors(features: Tensor) -> Tensor:
        y, x = (STRIDE * torch.arange(size, device=features.device) for size in features.shape[2:])
        centres = torch.cartesian_prod(y, x).flip(1)
        return torch.cat([centres - ANCHOR / 2, centres + ANCHOR / 2], dim=1)
