"""Small models, and makers of their inputs for any count of RoIs, boxes, rows or queries."""

import torch
from torch import nn

from mmops import ops


def randomised(module):
    """Offsets start at zero, which would prove nothing."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def rois(count):
    start = torch.rand(count, 2) * 12
    return torch.cat([torch.randint(2, (count, 1)), start, start + 1 + torch.rand(count, 2) * 10], 1)


class Pooling(nn.Module):
    dynamic = ((), (0,))

    def __init__(self):
        super().__init__()
        self.align, self.pool = ops.RoIAlign((2, 3), 0.5), ops.RoIPool(2, 0.5)
        self.deformed = ops.ModulatedDeformRoIPoolPack(2, 4, 8, spatial_scale=0.5)

    def forward(self, input, rois):
        return [layer(input * 2, rois).sin() for layer in (self.align, self.pool, self.deformed)]

    @staticmethod
    def inputs(count):
        return torch.randn(2, 4, 10, 12), rois(count)


class Convolution(nn.Module):
    dynamic = ((2,),)

    def __init__(self):
        super().__init__()
        self.plain = ops.DeformConv2dPack(4, 6, 3, padding=1, deform_groups=2)
        self.modulated = ops.ModulatedDeformConv2dPack(6, 4, 3, padding=1, groups=2)

    def forward(self, input):
        return [self.modulated(self.plain(input).tanh())]

    @staticmethod
    def inputs(count):
        return (torch.randn(2, 4, count + 3, 5).contiguous(memory_format=torch.channels_last),)


class Attention(nn.Module):
    dynamic = ((1,), (), (1,), ())

    def __init__(self):
        super().__init__()
        self.attention = ops.MultiScaleDeformableAttention(8, 2, 2, 3, dropout=0, batch_first=True)

    def forward(self, query, value, points, shapes):
        return [self.attention(query, value=value, reference_points=points, spatial_shapes=shapes)]

    @staticmethod
    def inputs(count):
        shapes = torch.tensor([[4, 6], [2, 3]])
        return torch.randn(2, count, 8), torch.randn(2, 30, 8), torch.rand(2, count, 2, 2), shapes


class TwoStages(nn.Module):
    """The number of RoIs is what NMS leaves, and so is not known until the graph runs."""

    dynamic = ((), (0,), (0,))

    def __init__(self):
        super().__init__()
        self.pool, self.head = ops.DeformRoIPoolPack(2, 4, 8, spatial_scale=0.5), nn.Linear(16, 1)

    def forward(self, input, proposals, scores):
        dets, kept = ops.nms(proposals[:, 1:], scores, 0.3, score_threshold=0.2)
        rois = proposals[kept]
        scores = self.head(self.pool(input, rois).flatten(1)).squeeze(1).sigmoid()
        config = {"type": "nms", "iou_threshold": 0.1}
        return [dets, scores, *ops.batched_nms(rois[:, 1:], scores, rois[:, 0].long(), config)]

    @staticmethod
    def inputs(count):
        return torch.randn(2, 4, 10, 12), rois(count), torch.rand(count)


MODELS = [Pooling, Convolution, Attention, TwoStages]


def outputs_and_gradients(model, inputs):
    first = inputs[0].detach().requires_grad_()
    outputs = model(first, *inputs[1:])
    loss = sum(each.square().sum() for each in outputs if each.requires_grad)
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    return outputs, torch.autograd.grad(loss, [first, *parameters])
